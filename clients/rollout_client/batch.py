"""Samples and episodes as padded arrays, for a loss."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rollout_grpc.core.checks import check_count
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import Sample


class Row(Protocol):
    """A whole sequence, such as a row of an episode. Its four lists have one length."""

    @property
    def token_ids(self) -> Sequence[int]: ...
    @property
    def loss_mask(self) -> Sequence[int]: ...
    @property
    def logprobs(self) -> Sequence[float]: ...
    @property
    def policy_versions(self) -> Sequence[int]: ...


Item: TypeAlias = Sample | Row


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenBatch:
    """All arrays but `groups` have the shape (rows, length), and are padded on the right.

    An entry describes the token in its own place, so the logits at position `i - 1` go with
    `logprobs[:, i]`. Outside `loss_mask`, logprobs, versions and entropies are 0.
    """

    token_ids: NDArray[np.int64]
    attention_mask: NDArray[np.bool_]
    loss_mask: NDArray[np.bool_]
    """True for the tokens that the policy sampled."""
    logprobs: NDArray[np.float32]
    policy_versions: NDArray[np.uint64]
    groups: NDArray[np.int64]
    """For each row, the index of the item that it came from: a sample, a row or a group of them."""
    raw_logprobs: NDArray[np.float32] | None = None
    """If every row has them."""
    entropies: NDArray[np.float32] | None = None
    """If every row has them."""

    def __len__(self) -> int:
        return len(self.token_ids)


def to_batch(
    items: Iterable[Item | Iterable[Item]], *, pad_token_id: int = 0, pad_to_multiple_of: int = 1
) -> TokenBatch:
    """One row for each sample, after its prompt, and for each row of an episode.

    An item may be a group of them, as `generate_many` returns and as an episode's `rows` are.
    """
    check_count("pad_token_id", pad_token_id)
    check_count("pad_to_multiple_of", pad_to_multiple_of, low=1)
    rows = list(_rows(items))
    if not rows:
        raise InvalidRequestError("There are no samples or rows to make a batch of.")
    longest = max(len(row.token_ids) for row in rows)
    shape = len(rows), longest + -longest % pad_to_multiple_of

    token_ids, loss_mask = np.full(shape, pad_token_id, np.int64), np.zeros(shape, np.bool_)
    for index, row in enumerate(rows):
        token_ids[index, : len(row.token_ids)] = row.token_ids
        loss_mask[index, : len(row.token_ids)] = row.loss_mask

    def per_token(field: str, dtype: type) -> Any:
        """A sample's values end where its row ends, as do those of a whole row."""
        array: NDArray[Any] = np.zeros(shape, dtype)
        for index, row in enumerate(rows):
            values, end = getattr(row.source, field, ()), len(row.token_ids)
            if not len(values) and loss_mask[index].any():
                return None
            array[index, end - len(values) : end] = values
        array[~loss_mask] = 0
        return array

    return TokenBatch(
        token_ids=token_ids,
        attention_mask=np.arange(shape[1]) < np.array([[len(row.token_ids)] for row in rows]),
        loss_mask=loss_mask,
        logprobs=per_token("logprobs", np.float32),
        policy_versions=per_token("policy_versions", np.uint64),
        groups=np.array([row.group for row in rows], np.int64),
        raw_logprobs=per_token("raw_logprobs", np.float32),
        entropies=per_token("entropies", np.float32),
    )


class _Row(NamedTuple):
    group: int
    token_ids: Sequence[int]
    loss_mask: Sequence[int]
    source: Item


def _rows(items: Iterable[Any]) -> Iterator[_Row]:
    for index, item in enumerate(items):
        for member in item if isinstance(item, Iterable) and not _is_row(item) else [item]:
            yield _row(index, member)


def _is_row(item: object) -> bool:
    return hasattr(item, "loss_mask")


def _row(index: int, item: Any) -> _Row:
    if isinstance(item, Sample):
        prompt = item.prompt_token_ids
        # A sample that was aborted before its first token may not have had its prompt read.
        if item.token_ids and not prompt:
            raise InvalidRequestError(
                f"A sample in item {index} lacks its prompt. Use generate_many, "
                "or generate with return_prompt_token_ids=True."
            )
        mask = (False,) * len(prompt) + (True,) * len(item.token_ids)
        row, lists = _Row(index, prompt + item.token_ids, mask, item), []
    elif _is_row(item):
        row, lists = _Row(index, item.token_ids, item.loss_mask, item), [item.loss_mask]
    else:
        raise InvalidRequestError(
            f"Item {index} holds a {type(item).__name__}, where a sample or a row belongs. "
            "For an episode, pass its rows."
        )
    if any(len(v) != len(item.token_ids) for v in (*lists, item.logprobs, item.policy_versions)):
        raise InvalidRequestError(f"The lists of a row in item {index} differ in length.")
    return row
