"""When two messages count as the same, although an agent has stored and respelt one of them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rollout_grpc.core.chat import Chat
from rollout_grpc.tokenization.chat_format import REASONING_FIELDS, TOOL_CALLS, Json

_END_OF_REASONING = "</think>"
# Agents number calls anew, and move cache marks from turn to turn.
_UNSTABLE_FIELDS = ("tool_call_id", "cache_control")
_ENDING_OPTIONS = ("add_generation_prompt", "continue_final_message")


class Said(NamedTuple):
    """An assistant's message, as digests."""

    answer: bytes
    """Its tool calls, or else its text."""
    extras: tuple[bytes | None, bytes | None]
    """What agents leave out: the reasoning, and any text beside tool calls."""
    call_ids: tuple[str, ...]
    space_after: int
    """How many characters of space end its text."""

    @classmethod
    def of(cls, message: Json) -> Self:
        # A model without a response template leaves its reasoning in the text.
        thought, _, text = _text(message).rpartition(_END_OF_REASONING)
        reasoning = (_reasoning(message) + thought.replace("<think>", "", 1)).strip()
        space_after, text = len(text) - len(text.rstrip()), text.strip()
        calls = message.get(TOOL_CALLS) or []
        functions = [call["function"] for call in calls]
        called = [[f["name"], _canonical(f.get("arguments") or {})] for f in functions]
        return cls(
            _digest([called, None if calls else _canonical(text)]),
            (_digest(reasoning) if reasoning else None, _digest(text) if calls and text else None),
            tuple(call.get("id", "") for call in calls),
            space_after,
        )

    def allows(self, returned: "Said") -> bool:
        """Whether each extra came back as it was, or not at all."""
        pairs = zip(self.extras, returned.extras, strict=True)
        return all(theirs in (None, ours) for ours, theirs in pairs)


@dataclass(frozen=True, slots=True)
class History:
    prefixes: list[bytes]
    """`prefixes[i]` stands for the first `i` messages."""
    said: dict[int, Said]
    """By their positions, the assistant's messages."""
    options: bytes
    prefill: Json | None
    """The last message, if the reply is to continue it."""

    @classmethod
    def of(cls, chat: Chat) -> Self:
        prefixes, said, images = [b""], {}, iter(chat.images)
        for at, message in enumerate(chat.messages):
            files = [next(images) for _ in _parts(message, "image")]
            if message["role"] == "assistant" and not files:
                said[at] = Said.of(message)
                own = said[at].answer
            else:
                fields = {k: v for k, v in message.items() if k not in _UNSTABLE_FIELDS}
                own = _digest([fields, [hashlib.sha256(file).hexdigest() for file in files]])
            prefixes.append(chained(prefixes[-1], own))
        options = {k: v for k, v in chat.template_options.items() if k not in _ENDING_OPTIONS}
        continues = chat.template_options.get("continue_final_message")
        return cls(prefixes, said, _digest(options), chat.messages[-1] if continues else None)

    @property
    def reply_position(self) -> int:
        return len(self.prefixes) - (1 if self.prefill is None else 2)

    def whole(self, reply: Json, ending: str) -> Json:
        """The message that the agent will hold for this reply, if it adds `ending` to the text."""
        prefill = self.prefill or {}
        return reply | {
            "content": _text(prefill) + _text(reply) + ending,
            "reasoning_content": _reasoning(prefill) + _reasoning(reply),
        }


def chained(prefix: bytes, message: bytes) -> bytes:
    return hashlib.sha256(prefix + message).digest()


def _parts(message: Json, kind: str) -> Iterator[Json]:
    content = message.get("content")
    return (part for part in (content if isinstance(content, list) else ()) if part["type"] == kind)


def _text(message: Json) -> str:
    if isinstance(content := message.get("content"), str):
        return content
    return "".join(part["text"] for part in _parts(message, "text"))


def _reasoning(message: Json) -> str:
    return str(next(filter(None, map(message.get, REASONING_FIELDS)), ""))


def _canonical(value: Any) -> str:
    """In an object or a list, spacing, the order of keys and 3.0 for 3 do not count."""
    text = value if isinstance(value, str) else json.dumps(value)
    try:
        parsed = json.loads(text, parse_float=_number)
        return json.dumps(parsed, sort_keys=True) if isinstance(parsed, dict | list) else text
    except (ValueError, RecursionError):
        return text


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
