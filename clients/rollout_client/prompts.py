"""The forms in which people hold a prompt or a list of token ids."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import ChatMessage


class Array(Protocol):
    """A numpy array or a torch tensor."""

    def tolist(self) -> Any: ...


TokenIds: TypeAlias = Sequence[SupportsIndex] | Array
Prompt: TypeAlias = str | TokenIds | Sequence[ChatMessage | Mapping[str, str]]

_TEMPLATE_HINT = "Apply the chat template yourself, and pass the token ids."


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    """The one field of a `GenerateRequest` that holds this kind of prompt."""
    if isinstance(prompt, str):
        return {"prompt": as_text("prompt", prompt)}
    items = _as_list("prompt", prompt)
    if items and isinstance(items[0], ChatMessage | Mapping):
        return {"messages": tuple(_as_message(i, item) for i, item in enumerate(items))}
    return {"prompt_token_ids": as_token_ids("prompt", items)}


def as_token_ids(name: str, values: TokenIds | Iterable[int]) -> tuple[int, ...]:
    items = _as_list(name, values)
    if set(map(type, items)) <= {int}:
        return tuple(items)
    return tuple(_as_token_id(name, position, item) for position, item in enumerate(items))


def as_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise InvalidRequestError(f"{name} must be a string, not {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{name} has the lone surrogate {text[error.start]!a} at position {error.start}, "
            "which is not text. Remove it."
        ) from None
    return text


def _as_list(name: str, values: object) -> list[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
        # A tokenizer that is asked for tensors returns a batch of one.
        if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
            values = values[0]
    if isinstance(values, Mapping):
        raise InvalidRequestError(
            f"{name} is a mapping. Pass a tokenizer's input_ids, or put chat messages in a list."
        )
    if isinstance(values, str | bytes | bytearray) or not isinstance(values, Iterable):
        raise InvalidRequestError(f"{name} must be a sequence of token ids, not {values!r:.60}.")
    return list(values)


def _as_token_id(name: str, position: int, item: Any) -> int:
    if not isinstance(item, bool):
        try:
            return operator.index(item)
        except TypeError:
            pass
    hint = " A call takes one sequence, not a batch." if isinstance(item, str | Sequence) else ""
    raise InvalidRequestError(
        f"{name} has {item!r:.60} at position {position}, but a token id is a whole number.{hint}"
    )


def _as_message(position: int, item: object) -> ChatMessage:
    name = f"Message {position}"
    if isinstance(item, ChatMessage):
        item = {"role": item.role, "content": item.content}
    if not isinstance(item, Mapping):
        raise InvalidRequestError(f"{name} must have a role and content, not be {item!r:.60}.")
    # A dataset's rows share one schema, and so carry None for the keys that they lack.
    if extra := [key for key in item if key not in ("role", "content") and item[key] is not None]:
        raise InvalidRequestError(
            f"{name} has {extra}, but only role and content can be sent. {_TEMPLATE_HINT}"
        )
    if isinstance(item.get("content"), list):
        raise InvalidRequestError(f"{name}'s content is a list, not a string. {_TEMPLATE_HINT}")
    return ChatMessage(
        as_text(f"{name}'s role", item.get("role")),
        as_text(f"{name}'s content", item.get("content")),
    )
