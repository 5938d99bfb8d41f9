"""What a step's logits processors ask for, and how it is done to the logits."""

import math
from array import array
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import ArrayLike, NDArray

from rollout_grpc.model.devices import to_device

Bitmask = NDArray[np.uint8]
"""A bit for each token, which is set if it is allowed. Whole words of 32, lowest bit first."""

_MAX_MASK_THREADS = 8
_NOTHING_ALLOWED = (
    "No token is allowed next: the format, allowed_token_ids and bad_words rule them all out "
    "between them. Loosen one."
)


def bitmask(token_ids: Iterable[int], vocab_size: int, *, allow: bool) -> Bitmask:
    """Allows only these tokens, or all but these."""
    flags = np.zeros(32 * math.ceil(vocab_size / 32), bool)
    flags[:vocab_size] = not allow
    flags[np.fromiter(token_ids, np.int64)] = allow
    return np.packbits(flags, bitorder="little")


class Shifts(NamedTuple):
    """What to add to the logits of some tokens, no two of them alike."""

    token_ids: NDArray[np.int64]
    values: NDArray[np.float32]


class Seen(Protocol):
    factor: float
    seen: "array[int]"


@dataclass
class LogitEdits:
    """By row. Each kind is applied to all its rows at once."""

    vocab_size: int
    biases: dict[int, Shifts] = field(default_factory=dict)
    penalties: dict[int, Seen] = field(default_factory=dict)
    """For repetition."""
    count_penalties: dict[int, Shifts] = field(default_factory=dict)
    """For presence and frequency."""
    allowed: dict[int, Bitmask] = field(default_factory=dict)
    matchers: dict[int, LLMatcher] = field(default_factory=dict)
    """Their masks are still to be computed."""
    preferred: dict[int, Bitmask] = field(default_factory=dict)
    """Masks that give way where they would leave no token."""
    forced: dict[int, int] = field(default_factory=dict)
    """The token to take. It keeps the model's logprob, and nothing is truncated."""
    dead_ends: dict[int, str] = field(default_factory=dict)
    """Why no token is allowed. Such a row's logprob comes out as NaN."""

    def allow(self, row: int, mask: Bitmask) -> None:
        """Masks are shared among samples, so none is changed in place."""
        if row in self.allowed:
            mask = mask & self.allowed[row]
            if not mask.any():
                self.dead_ends.setdefault(row, _NOTHING_ALLOWED)
        self.allowed[row] = mask

    def allow_matching(self, row: int, mask: Bitmask, matcher: LLMatcher) -> None:
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            self.dead_ends[row] = f"The sample cannot follow its format any further: {cause}"
            mask = np.zeros_like(mask)
        self.allow(row, mask)

    def combine_masks(self) -> None:
        """Once every processor has been asked."""
        if self.matchers:
            # One call for all rows: each call gives up the GIL, and may wait long to get it back.
            words = np.empty((len(self.matchers), math.ceil(self.vocab_size / 32)), np.int32)
            numbered = [(matcher, at) for at, matcher in enumerate(self.matchers.values())]
            fill_next_token_bitmask_par(_mask_threads(), numbered, words)
            for (row, matcher), bits in zip(self.matchers.items(), words, strict=True):
                self.allow_matching(row, bits.view(np.uint8), matcher)
        for row, mask in self.preferred.items():
            if row not in self.allowed or (mask := mask & self.allowed[row]).any():
                self.allowed[row] = mask

    def allowed_ids(self, row: int) -> NDArray[np.int32]:
        """Empty for the whole vocabulary."""
        flags = np.unpackbits(self.allowed[row], count=self.vocab_size, bitorder="little")
        return np.flatnonzero(flags[: 0 if flags.all() else None]).astype(np.int32)

    def apply(self, scores: torch.Tensor) -> None:
        """In place, before the temperature."""
        if self.allowed:
            _mask(scores, self.allowed)
        if self.biases:
            _shift(scores, self.biases)
        if self.penalties:
            _penalise(scores, self.penalties)
        if self.count_penalties:
            _shift(scores, self.count_penalties)


@cache
def _mask_threads() -> LLExecutor:
    """Fewer than torch's, whose own go on spinning after a forward pass."""
    return LLExecutor(min(_MAX_MASK_THREADS, max(1, torch.get_num_threads() // 2)))


def _mask(scores: torch.Tensor, masks: dict[int, Bitmask]) -> None:
    """Adds 0 or -inf, so that a logit that is not finite still spoils its row."""
    device, vocab_size = scores.device, scores.shape[1]
    if device.type == "cpu":  # One row at a time stays in the core's cache.
        rows, terms = scores.numpy(), np.empty((4 * math.ceil(vocab_size / 32), 8), np.float32)
        with np.errstate(invalid="ignore"):
            for row, mask in masks.items():
                _TERMS.take(mask, axis=0, out=terms, mode="clip")
                rows[row] += terms.ravel()[:vocab_size]
        return
    codes = to_device(np.stack(list(masks.values())), device).int()
    added = torch.nn.functional.embedding(codes, to_device(_TERMS, device)).flatten(1)
    scores[to_device(np.array(list(masks), np.int64), device)] += added[:, :vocab_size]


_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_TERMS = np.where(_BITS, 0, -np.inf).astype(np.float32)
"""For each byte of a mask, what its eight tokens get."""


def _shift(scores: torch.Tensor, shifts: dict[int, Shifts]) -> None:
    token_ids, values = zip(*shifts.values(), strict=True)
    rows = _repeated(list(shifts), token_ids, scores.device)
    columns = to_device(np.concatenate(token_ids), scores.device)
    scores[rows, columns] += to_device(np.concatenate(values), scores.device)


def _penalise(scores: torch.Tensor, penalties: dict[int, Seen]) -> None:
    factors = np.array([penalty.factor for penalty in penalties.values()], np.float32)
    tokens, device = [penalty.seen for penalty in penalties.values()], scores.device
    rows, penalty = _repeated(list(penalties), tokens, device), _repeated(factors, tokens, device)
    token_ids = to_device(np.frombuffer(bytearray().join(tokens), np.int64), device)
    seen = scores[rows, token_ids]
    scores[rows, token_ids] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _repeated(values: ArrayLike, parts: Sequence[Sized], device: torch.device) -> torch.Tensor:
    """Each value, once for every entry of its part."""
    return to_device(np.repeat(values, [len(part) for part in parts]), device)
