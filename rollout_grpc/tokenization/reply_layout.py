"""The text that a chat template puts around reasoning, an answer and tool calls.

A response template says how to read a reply, in patterns that cannot be run backwards. How to
write one is found by rendering replies with markers in them, and cutting at the markers.
"""

from __future__ import annotations

import os
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rollout_grpc.core.errors import InvalidRequestError

if TYPE_CHECKING:  # It imports transformers, which waits until the server listens.
    from rollout_grpc.tokenization.tokenizer import TextCodec

_QUESTION, _THOUGHT, _ANSWER, _NAME = "Qzquestion", "Qzthought", "Qzanswer", "qzname"
_STRINGS: dict[str, object] = {"qzone": "Qzfirst", "qztwo": "Qzsecond"}
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in _STRINGS}
_FUNCTION = {"name": _NAME, "description": "A tool."}
_TOOL = {"function": _FUNCTION | {"parameters": {"type": "object", "properties": _PROPERTIES}}}
_JSON_ARGUMENTS = re.compile(r'\{\s*"qzone":\s*"Qzfirst",\s*"qztwo":\s*"Qzsecond"\s*\}')


class Reasoning(NamedTuple):
    open: str
    close: str
    resume: str = ""
    """Between `close` and the rest of the reply."""
    lead: str = ""
    """Whitespace before `open`."""


# Many templates drop the reasoning from a history, so rendering would not show these.
_KNOWN_REASONING = (
    Reasoning("<think>", "</think>", "\n\n"),
    Reasoning("<|channel>thought\n", "<channel|>"),
    Reasoning("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    Reasoning("[THINK]", "[/THINK]"),
)


class Pairs(NamedTuple):
    """Arguments that are not JSON: `first` key `assign` value `separator` key `assign` value."""

    first: str
    assign: str
    separator: str
    quote: str
    """Before a string. If there is none, `value_end` follows values of every type."""
    value_end: str
    python_booleans: bool


class Calls(NamedTuple):
    """`open` name `middle` arguments `between` name `middle` arguments `close`."""

    open: str
    middle: str
    between: str | None
    """None if a reply has at most one call."""
    close: str
    """With the end of the turn, if the template writes one."""
    pairs: Pairs | None
    """None for arguments in JSON."""


class ReplyLayout:
    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec

    @cached_property
    def reasoning(self) -> Reasoning | None:
        codec = self._codec
        declared = (codec.chat_format.response_template(with_tools=False) or {}).get("fields", {})
        source = f"{codec.chat_template} {declared}".replace("\\", "")
        prompt = self._render(add_generation_prompt=True).rstrip()
        for known in _KNOWN_REASONING:
            is_named = known.close in source and known.open.partition(">")[0] in source
            if is_named or prompt.endswith(known.open.rstrip()):
                return self._with_whitespace(known)
        return None

    @cached_property
    def response_template(self) -> dict[str, Any] | None:
        """It tells the reasoning from the answer, for a model of which no other is known."""
        if not (self.reasoning and self.turn_start):
            return None
        thought = {"open": self.reasoning.open, "close": self.reasoning.close}
        answer = {"open": self.answer_open} if self.answer_open else {}
        fields = {"reasoning_content": thought, "content": answer}
        return {"start_anchor": self.turn_start, "fields": fields}

    @cached_property
    def turn_start(self) -> str:
        """What begins an assistant's message, before any reasoning."""
        return self._head.removeprefix(_shared_start(self._head, self._render()))

    @cached_property
    def answer_open(self) -> str:
        before, found, _ = self._after_reasoning(self._reply(content=_ANSWER)).partition(_ANSWER)
        return before if found and before.strip() else ""

    @cached_property
    def calls(self) -> Calls | None:
        """None if the template writes no calls, or not in a way that fits."""
        try:
            opening, call = self._after_reasoning(self._write_calls(_STRINGS)).split(_NAME)
            if arguments := _JSON_ARGUMENTS.search(call):
                middle, close, pairs = call[: arguments.start()], call[arguments.end() :], None
            else:
                middle, close, pairs = self._read_pairs(call)
        except ValueError:
            return None
        twice = self._write_calls(_STRINGS, _STRINGS).split(_NAME)
        between = twice[1].removeprefix(call.removesuffix(close)) if len(twice) == 3 else None
        return Calls(opening, middle, between, close, pairs)

    def _read_pairs(self, call: str) -> tuple[str, str, Pairs]:
        """Raises a ValueError if the markers are not where a list of pairs has them."""
        first, assign, inside, _, tail = re.split("qzone|Qzfirst|qztwo|Qzsecond", call)
        _, flag = self._write_calls({"qzone": True}).split("qzone")
        bare, _ = re.split("[Tt]rue", flag)
        _, without = self._write_calls({}).split(_NAME)
        value_end = "".join(re.findall(r"^\s*(?:<[^<>]*>|\S)", inside))
        close = tail.removeprefix(value_end)
        middle = without.removesuffix(close)
        fits = tail.startswith(value_end) and without.endswith(close) and first.startswith(middle)
        if not (value_end and fits and assign.startswith(bare)):
            raise ValueError(call)
        first, separator = first.removeprefix(middle), inside.removeprefix(value_end)
        quote = assign.removeprefix(bare)
        return middle, close, Pairs(first, bare, separator, quote, value_end, "True" in flag)

    def _with_whitespace(self, known: Reasoning) -> Reasoning:
        """As the template has it, where that keeps the reasoning."""
        for fields in ({"content": _ANSWER}, {"tool_calls": [_call(_STRINGS)]}):
            before, found, after = self._reply(reasoning=_THOUGHT, **fields).partition(_THOUGHT)
            if found:
                lead, rest = before.partition(known.open)[0], after.partition(known.close)[2]
                resume = known.resume.strip() or rest[: len(rest) - len(rest.lstrip("\n"))]
                return known._replace(resume=resume, lead="" if lead.strip() else lead)
        return known

    def _after_reasoning(self, reply: str) -> str:
        if self.reasoning:
            reply = reply.rpartition(self.reasoning.close)[2]
        return reply.lstrip("\n")

    def _write_calls(self, *arguments: dict[str, object]) -> str:
        return self._reply(tool_calls=list(map(_call, arguments))).rstrip()

    def _reply(self, **fields: Any) -> str:
        """Empty if the template refuses it."""
        return self._render({"role": "assistant", "content": ""} | fields).removeprefix(self._head)

    @cached_property
    def _head(self) -> str:
        """The prompt, less whatever it has of the reply."""
        prompt = self._render(add_generation_prompt=True)
        for known in _KNOWN_REASONING:
            prompt = prompt.partition(known.open)[0]
        return _shared_start(prompt, self._render({"role": "assistant", "content": _ANSWER}))

    def _render(self, *reply: dict[str, Any], add_generation_prompt: bool = False) -> str:
        """What follows the user's question."""
        chat = [{"role": "user", "content": _QUESTION}, *reply]
        tools = [{"type": "function"} | _TOOL]
        try:
            text = self._codec.render_chat(
                chat, tools=tools, add_generation_prompt=add_generation_prompt
            )
        except InvalidRequestError:
            return ""
        return text.rpartition(_QUESTION)[2]


def _call(arguments: dict[str, object]) -> dict[str, Any]:
    function = {"name": _NAME, "arguments": arguments}
    return {"id": "call00001", "type": "function", "function": function}


def _shared_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071
