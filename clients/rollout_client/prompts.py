"""The forms in which people hold a prompt or a list of token ids."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

from rollout_grpc.core.checks import check_count
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import ChatMessage


class Array(Protocol):
    """A numpy array or a torch tensor."""

    def tolist(self) -> Any: ...


TokenIds: TypeAlias = Sequence[SupportsIndex] | Array
Prompt: TypeAlias = str | TokenIds | Sequence[ChatMessage | Mapping[str, Any]]

_TEMPLATE_HINT = "Apply the chat template yourself, and pass the token ids."


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    """The field of a `GenerateRequest` for this kind of prompt, and any images inside it."""
    if isinstance(prompt, str):
        return {"prompt": as_text("prompt", prompt)}
    items = _as_list("prompt", prompt)
    if items and isinstance(items[0], ChatMessage | Mapping):
        images: list[object] = []
        messages = tuple(_as_message(i, item, images) for i, item in enumerate(items))
        return {"messages": messages, "images": images}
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


def _as_message(position: int, item: object, images: list[object]) -> ChatMessage:
    """Appends to `images` those that the message holds."""
    name = f"Message {position}"
    role: object
    content: object
    if isinstance(item, ChatMessage):
        role, content, image_count = item.role, item.content, item.image_count
        check_count(f"{name}'s image_count", image_count)
    elif isinstance(item, Mapping):
        _check_keys(name, item, "role", "content")
        role, content, image_count = item.get("role"), item.get("content"), 0
        if isinstance(content, list):
            content, image_count = _join_parts(name, content, images)
    else:
        raise InvalidRequestError(f"{name} must have a role and content, not be {item!r:.60}.")
    return ChatMessage(
        as_text(f"{name}'s role", role), as_text(f"{name}'s content", content), image_count
    )


def _join_parts(name: str, parts: list[object], images: list[object]) -> tuple[str, int]:
    """On the wire a message is its images and then one text. Another order is another prompt."""
    text, image_count = None, 0
    for part in parts:
        if not isinstance(part, Mapping) or part.get("type") not in ("text", "image"):
            raise InvalidRequestError(
                f"{name} has the part {part!r:.60}, but a part's type is 'text' or 'image'."
            )
        kind = part["type"]
        _check_keys(f"{name}'s {kind} part", part, "type", kind)
        if text is not None:
            raise InvalidRequestError(
                f"{name} has a part after its text, but only images followed by one text can be "
                f"sent. {_TEMPLATE_HINT}"
            )
        if kind == "text":
            text = as_text(f"{name}'s text", part.get("text"))
        else:
            image_count += 1
            if part.get("image") is not None:
                images.append(part["image"])
    return text or "", image_count


def _check_keys(name: str, item: Mapping[Any, object], *known: str) -> None:
    # A dataset's rows share one schema, and so carry None for the keys that they lack.
    if extra := [key for key in item if key not in known and item[key] is not None]:
        raise InvalidRequestError(
            f"{name} has {extra}, but only {' and '.join(known)} can be sent. {_TEMPLATE_HINT}"
        )
