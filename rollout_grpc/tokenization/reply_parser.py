"""A sample as an assistant's message: text, reasoning and tool calls.

transformers' response parser runs twice. The first pass only cuts the text into regions, so it
cannot fail. The second reads one tool call, and a call that it cannot read is passed on as text.
"""

from __future__ import annotations

import json
from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import regex

from rollout_grpc.core.generation import FinishReason, Sample, SamplingParams
from rollout_grpc.tokenization.argument_types import retyped
from rollout_grpc.tokenization.chat_format import REASONING_FIELDS, TOOL_CALLS, Json, strict_json
from rollout_grpc.tokenization.detokenizer import NO_CONTEXT, Detokenizer

if TYPE_CHECKING:  # It imports transformers, which waits until the server listens.
    from rollout_grpc.tokenization.tokenizer import TextCodec

_UNCLAIMED = "unclaimed"
"""The region of text that is in no other, in a format that has no default region."""
_ESCAPE = "\ufdd0"
"""Put inside a control token's text where ordinary tokens wrote it. Unicode never assigns it."""
_CLOSING_TAG = regex.compile(r"</[^<>]*>")
_NOT_FINITE = regex.compile(r'"(?:\\.|[^"\\]++)*+"(*SKIP)(*FAIL)|Infinity|NaN')


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """JSON, unless the model gave a string as the arguments. Then it is that string."""


@dataclass
class ReplyDelta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0


class ReplyParser:
    """Turns each piece of one sample into a delta. Their sum does not depend on the piece sizes."""

    def __init__(
        self,
        codec: TextCodec,
        template: Json,
        prompt: tuple[int, ...],
        *,
        tools: list[Json],
        params: SamplingParams,
        continues: bool = False,
    ) -> None:
        """With `continues`, the prompt ends inside the message."""
        self._tokenizer = cast(Any, codec.tokenizer)
        self._template, self._tools, self._stop = template, tools, params.stop
        self._text = _ControlText(codec, template, params, prompt if continues else ())
        prefix = self._tokenizer.decode(list(prompt), clean_up_tokenization_spaces=False)
        regions = _regions_only(template)
        self._regions = self._tokenizer.get_response_parser(regions, prefix=prefix)
        initial = self._regions.initial_events
        last = [*takewhile(lambda event: event["type"] != "region_close", reversed(initial))]
        self._prefix_of_open_call = prefix if last and last[0]["field"] == TOOL_CALLS else ""
        self._held_space: dict[str, str] = {}
        """For each of content and reasoning that has begun."""
        if any(event.get("text", "").strip() for event in last):
            self._held_space[_destination(last[0]["field"])] = ""
            # The parser may hold the prompt's last space back, and would give it as the sample's.
            self._regions = self._tokenizer.get_response_parser(regions, prefix=prefix.rstrip())
        self._unclaimed = ""
        self._answered = False
        self._reasons = bool(last) and _is_in_reasoning(last[0])

    def delta(self, sample: Sample) -> ReplyDelta:
        delta, events = ReplyDelta(), []
        stopped_at = len(sample.token_ids) if sample.finish_reason is FinishReason.STOP else 0
        for count, token in enumerate(sample.token_ids, 1):
            if text := self._text.add(token, stops=count == stopped_at):
                events += self._regions.feed(text)
            if events:
                self._reasons = _is_in_reasoning(events[-1])
            delta.reasoning_tokens += self._reasons
        if sample.finish_reason:
            events += self._regions.feed(self._text.finish()) + self._regions.finalize()[1]
        for event in events:
            name = event["field"]
            if name == TOOL_CALLS:
                if event["type"] == "region_close":
                    self._close_call(delta, event["value"], sample.finish_reason)
            elif name == _UNCLAIMED:
                self._unclaimed += event.get("text", "")
            elif event["type"] == "region_chunk":
                self._write(delta, name, event["text"])
        self._answered |= bool(delta.content or delta.tool_calls)
        if sample.finish_reason and not self._answered:
            self._write(delta, _UNCLAIMED, self._unclaimed)
        return delta

    def _write(self, delta: ReplyDelta, region: str, text: str) -> None:
        """transformers strips a region when it closes, by which time a stream has sent it."""
        text, to = self._text.visible(text), _destination(region)
        if self._template["fields"].get(region, {}).get("content_args", {}).get("strip", True):
            spaced = self._held_space[to] + text if to in self._held_space else text.lstrip()
            text = spaced.rstrip()
            if spaced:
                self._held_space[to] = spaced[len(text) :]
        setattr(delta, to, getattr(delta, to) + text)

    def _close_call(self, delta: ReplyDelta, region: Json, reason: FinishReason | None) -> None:
        opening, body, closing = region["opening"], region["body"], region["closing"]
        prefix, self._prefix_of_open_call = self._prefix_of_open_call, ""
        try:
            self._check_whole(body, closing, reason)
            delta.tool_calls += self._read_calls(opening + body, closing)
        except Exception:  # The model may write anything, and the parsers share no error class.
            in_prompt = prefix[prefix.rfind(opening) :].rstrip()
            self._write(delta, "content", (opening + body + closing).removeprefix(in_prompt))

    def _check_whole(self, body: str, closing: str, reason: FinishReason | None) -> None:
        """JSON shows by itself that it is cut or damaged. A list of tags would only get shorter."""
        calls = self._template["fields"][TOOL_CALLS]
        if calls.get("content") != "xml-inline":
            return
        if not closing and (close := _pattern(calls, "close")):
            stops = self._stop if reason is FinishReason.STOP else ()
            if not any(regex.search(close, body + stop, regex.DOTALL) for stop in stops):
                raise ValueError("The call is cut short.")
        outside = regex.sub(calls["content_args"]["tag_pattern"], "", body, flags=regex.DOTALL)
        if any(map(str.isalnum, _CLOSING_TAG.sub("", outside))):
            raise ValueError("The call has text outside its arguments.")

    def _read_calls(self, text: str, closing: str) -> list[ToolCall]:
        calls = self._template["fields"][TOOL_CALLS]
        if regex.compile(_pattern(calls, "close")).groupindex:  # It captures a part of the call.
            text += closing
        else:  # It may look ahead, at text that is not here.
            calls = {key: v for key, v in calls.items() if key not in ("close", "close_pattern")}
        template = self._template | {"fields": {TOOL_CALLS: calls | {"repeats": False}}}
        parser = self._tokenizer.get_response_parser(template, prefix="", tools=self._tools)
        parser.feed(text)
        value = parser.finalize()[0][TOOL_CALLS]
        if calls.get("content") == "xml-inline" and isinstance(value, dict):
            self._retype(value.get("function", value), text, calls["content_args"])
        return [self._call(each) for each in (value if isinstance(value, list) else [value])]

    def _retype(self, function: Json, text: str, options: Json) -> None:
        pairs = regex.finditer(options["tag_pattern"], text, flags=regex.DOTALL)
        texts = {pair["key"]: pair.groupdict().get("value", "") for pair in pairs}
        for offered in (tool["function"] for tool in self._tools):
            if offered["name"] == function["name"] and "arguments" in function:
                schema = offered.get("parameters")
                function["arguments"] = retyped(function["arguments"], texts, schema)

    def _call(self, parsed: Json) -> ToolCall:
        function = parsed.get("function", parsed)
        name, arguments = self._text.visible(function["name"]), function.get("arguments")
        if not name or ("arguments" not in function and len(function) > 1):
            raise ValueError("The call has no name, or its arguments are under another key.")
        if not isinstance(arguments, str):
            text = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
            arguments = _NOT_FINITE.sub(_as_number, text)
        strict_json([name, arguments])
        return ToolCall(name, self._text.visible(arguments) or "{}")


class _ControlText:
    """The sample's text, with the special tokens that a format may use put back into it.

    A control token counts only if it was sampled as that token. Where ordinary tokens write the
    same characters, they are escaped.
    """

    def __init__(
        self, codec: TextCodec, template: Json, params: SamplingParams, context: tuple[int, ...]
    ) -> None:
        self._controls, self._special = codec.control_tokens(template), codec.special_tokens
        self._params, vocabulary = params, codec.vocabulary_for(params, frozenset())
        self._any_control = _any_of(list(self._controls.values()))
        self._hidden = {at: t for at, t in self._controls.items() if not vocabulary.has_text(at)}
        self._any_hidden = _any_of(list(self._hidden.values()))
        start = vocabulary.context(context) if context else NO_CONTEXT
        self._detokenizer = Detokenizer.following(params, vocabulary, start)
        # The first holds back what may begin a stop string, so it cannot say where a token is.
        self._measure = Detokenizer(vocabulary, (), start) if params.stop else None
        self._length = 0
        self._marks: deque[tuple[int, int, str]] = deque()
        """Where each control token begins and ends in the sample's text."""
        self._pending, self._pending_start = "", 0

    def add(self, token: int, *, stops: bool) -> str:
        text, control = "", self._controls.get(token)
        if not (stops and self._is_dropped_at_the_end(token)):
            self._detokenizer.add(token)
            text = self._detokenizer.take(last=False)
            self._pending += text
            if self._measure:
                self._measure.add(token)
                text = self._measure.take(last=False)
        elif control and token not in self._hidden:
            self._hidden[token] = control
            self._any_hidden = _any_of(list(self._hidden.values()))
        self._length += len(text)
        if control:
            if token in self._hidden:
                self._marks.append((self._length, self._length, control))
            elif text.endswith(control):
                self._marks.append((self._length - len(control), self._length, control))
        return self._release(last=False)

    def finish(self) -> str:
        self._pending += self._detokenizer.take(last=True)
        return self._release(last=True)

    def visible(self, text: str) -> str:
        """As it stands in the sample's text."""
        return str(self._any_hidden.sub("", text)).replace(_ESCAPE, "")

    def _is_dropped_at_the_end(self, token: int) -> bool:
        """A special token that is a stop token, and no part of a longer stop string."""
        params, text = self._params, self._special.get(token)
        if text is None or params.include_stop_str_in_output:
            return False
        return not any(text in stop and text != stop for stop in params.stop)

    def _release(self, *, last: bool) -> str:
        released = ""
        while self._marks and self._marks[0][1] <= self._pending_start + len(self._pending):
            start, end, control = self._marks.popleft()
            released += self._take(start - self._pending_start) + control
            self._take(end - start)
        held = (m for m in self._any_control.finditer(self._pending, partial=True) if m.partial)
        length = len(self._pending)
        if not last:
            next_mark = self._marks[0][0] - self._pending_start if self._marks else length
            length = min(next_mark, next((match.start() for match in held), length))
        return released + self._take(length)

    def _take(self, length: int) -> str:
        text, self._pending = self._pending[:length], self._pending[length:]
        self._pending_start += length
        return str(self._any_control.sub(lambda match: _ESCAPE.join(match[0]), text))


def _as_number(match: Any) -> str:
    """JSON, and so a grammar, has numbers that are too large for a float. It has no NaN."""
    if match[0] == "NaN":
        raise ValueError("The call is not JSON.")
    return "1e999"


def _regions_only(template: Json) -> Json:
    """The same regions, each as plain text. A tool call keeps its two delimiters."""
    fields: Json = {}
    for name, given in template["fields"].items():
        opening, closing = _pattern(given, "open"), _pattern(given, "close")
        transform: Any = "{content}"
        if name == TOOL_CALLS:
            # The empty group stands in for a closing that never comes.
            opening = f"(?P<opening>{opening})(?P<closing>)"
            closing = closing and f"(?P<closing>{closing})"
            transform = {"opening": "{opening}", "body": "{content}", "closing": "{closing}"}
        patterns = {"open_pattern": opening, "close_pattern": closing}
        fields[name] = {key: pattern for key, pattern in patterns.items() if pattern}
        fields[name] |= {"content_args": {"strip": False}, "transform": transform}
    if all("open_pattern" in each for each in fields.values()):
        anchor = _pattern(template, "start_anchor")
        fields[_UNCLAIMED] = {"close_pattern": anchor, "transform": "{content}"}
    return template | {"fields": fields, "defaults": {}}


def _pattern(spec: Json, key: str) -> str:
    """A delimiter may be given as a pattern, as a string or as a list of strings."""
    if literals := spec.get(key):
        return str(_any_of([literals] if isinstance(literals, str) else literals).pattern)
    return str(spec.get(f"{key}_pattern", ""))


def _any_of(literals: list[str]) -> Any:
    longest_first = sorted(literals, key=len, reverse=True)
    return regex.compile("|".join(map(regex.escape, longest_first)) or "(?!)")


def _destination(region: str) -> str:
    return "reasoning" if region in REASONING_FIELDS else "content"


def _is_in_reasoning(event: Json) -> bool:
    return event["field"] in REASONING_FIELDS and event["type"] != "region_close"
