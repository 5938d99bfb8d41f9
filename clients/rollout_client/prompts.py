"""The forms in which people hold a prompt or a list of token ids."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Protocol, SupportsIndex, TypeAlias

from rollout_grpc.core.checks import check_count
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import ChatMessage, ToolCall


class Array(Protocol):
    """A numpy array or a torch tensor."""

    def tolist(self) -> Any: ...


TokenIds: TypeAlias = Sequence[SupportsIndex] | Array
Prompt: TypeAlias = str | TokenIds | Sequence[ChatMessage | Mapping[str, Any]]

_TEMPLATE_HINT = "Apply the chat template yourself, and pass the token ids."
_REASONING = ("reasoning", "thinking", "reasoning_content")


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


def as_json(name: str, value: object) -> str:
    """A string is taken to be JSON text already."""
    if isinstance(value, str):
        return as_text(name, value)
    try:
        return as_text(name, json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} cannot be written as JSON: {error}") from None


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
    if isinstance(item, ChatMessage):
        check_count(f"{name}'s image_count", item.image_count)
        message = item
    elif isinstance(item, Mapping):
        message = _from_mapping(name, item, images)
    else:
        raise InvalidRequestError(f"{name} must have a role and content, not be {item!r:.60}.")
    for key in ("role", "content", "reasoning", "tool_call_id", "name"):
        as_text(f"{name}'s {key}", getattr(message, key))
    for text in message.parts:
        as_text(f"{name}'s text", "" if text is None else text)
    return replace(message, tool_calls=_as_calls(name, message.tool_calls))


def _from_mapping(name: str, item: Mapping[str, Any], images: list[object]) -> ChatMessage:
    _check_keys(name, item, "role", "content", "tool_calls", "tool_call_id", "name", *_REASONING)
    given: dict[str, Any] = {key: value for key, value in item.items() if value is not None}
    for key in [key for key in _REASONING if key in given]:
        given["reasoning"] = given.pop(key)
    if isinstance(given.get("content"), list):
        parts = [_as_part(name, part, images) for part in given.pop("content")]
        # This form is the only one that older servers read.
        if not any(text is not None for text in parts[:-1]):
            given |= {"content": (parts and parts[-1]) or "", "image_count": parts.count(None)}
        else:
            given |= {"content": "", "parts": tuple(parts)}
    empty = "" if given.get("tool_calls") or given.get("reasoning") else None
    missing: dict[str, Any] = {"role": None, "content": empty}
    return ChatMessage(**missing | given)


def _as_part(name: str, part: object, images: list[object]) -> str | None:
    if not isinstance(part, Mapping) or part.get("type") not in ("text", "image"):
        raise InvalidRequestError(
            f"{name} has the part {part!r:.60}, but a part's type is 'text' or 'image'."
        )
    kind = part["type"]
    _check_keys(f"{name}'s {kind} part", part, "type", kind)
    if kind == "text":
        return as_text(f"{name}'s text", part.get("text"))
    if part.get("image") is not None:
        images.append(part["image"])
    return None


def _as_calls(name: str, calls: object) -> tuple[ToolCall, ...]:
    if not isinstance(calls, list | tuple):
        raise InvalidRequestError(f"{name}'s tool_calls must be a list, not {calls!r:.60}.")
    return tuple(_as_call(f"{name}'s tool_calls[{at}]", call) for at, call in enumerate(calls))


def _as_call(name: str, call: object) -> ToolCall:
    """OpenAI's form, or transformers', whose arguments are an object."""
    if isinstance(call, ToolCall):
        call = asdict(call)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping)):
        raise InvalidRequestError(f"{name} must have a name and arguments, not be {call!r:.60}.")
    return ToolCall(
        as_text(f"{name}'s name", function.get("name")),
        as_json(f"{name}'s arguments", function.get("arguments") or {}),
        as_text(f"{name}'s id", call.get("id") or ""),
    )


def _check_keys(name: str, item: Mapping[Any, object], *known: str) -> None:
    # A dataset's rows share one schema, and so carry None for the keys that they lack.
    if extra := [key for key in item if key not in known and item[key] is not None]:
        raise InvalidRequestError(
            f"{name} has {extra}, but only {', '.join(known)} can be sent. {_TEMPLATE_HINT}"
        )
