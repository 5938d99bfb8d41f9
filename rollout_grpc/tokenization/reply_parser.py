"""A sample as an assistant's message, through transformers' response parsing."""

from __future__ import annotations

import inspect
import json
import secrets
from functools import partial
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from rollout_grpc.core.generation import Sample
from rollout_grpc.tokenization.detokenizer import Detokenizer, Vocabulary

Json = dict[str, Any]

_TOOL_CALLS = "tool_calls"
_REASONING = ("reasoning_content", "reasoning", "thinking")


def response_template(tokenizer: Any, model_type: str, *, with_tools: bool) -> Json | None:
    """Without tools, what looks like a call is text."""
    template: Json | None = getattr(tokenizer, "response_template", None)
    if with_tools:
        return template or _familys_template(tokenizer, model_type)
    if template and (fields := {k: v for k, v in template["fields"].items() if k != _TOOL_CALLS}):
        return template | {"fields": fields}
    return None


def _familys_template(tokenizer: Any, model_type: str) -> Json | None:
    """transformers knows the formats of some families whose checkpoints do not state them."""
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:  # Its serving code is not part of its stable interface.
        return None
    # It takes a config, or in older releases a model. This passes for both.
    config = SimpleNamespace(model_type=model_type)
    either: Any = SimpleNamespace(model_type=model_type, config=config)
    return get_response_template(tokenizer, either)


class ReplyParser:
    """Turns each piece of one sample into a delta. The deltas do not depend on the piece sizes.

    From a tool call that is malformed or cut short on, the sample is passed through as content.
    """

    def __init__(
        self,
        codec: Any,
        template: Json,
        prompt: tuple[int, ...],
        tools: list[Json],
        stop: tuple[str, ...],
    ) -> None:
        tokenizer: Any = codec.tokenizer
        self._fields, self._specials = template["fields"], codec.special_tokens
        make = partial(tokenizer.get_response_parser, template, prefix=list(prompt), tools=tools)
        # Given ids, the parser tells a control token from its spelling. But a stop string may end
        # the text inside a token.
        self._decoder = None
        if stop or not (tokenizer.is_fast and "token_ids" in inspect.signature(make).parameters):
            decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
            self._decoder = Detokenizer(Vocabulary(decode, lambda _: True), stop)
        self._parser = make() if self._decoder else make(token_ids=True)
        self._sampled_specials: set[str] = set()
        self._text = ""
        self._understood: list[str] = []
        self._unclosed: list[str] = []
        # A sample that continues a message does not begin its text, so its first space counts.
        begun = takewhile(lambda e: e["type"] == "region_chunk", self._parser.initial_events[::-1])
        self._held_space = "" if any(event["text"].strip() for event in begun) else None

    def delta(self, sample: Sample) -> Json:
        delta: Json = {}
        if self._parser is None:
            return {"content": sample.text}
        self._text += sample.text
        try:
            for token in sample.token_ids:
                self._apply(self._parser.feed(self._input(token)), delta)
            if sample.finish_reason:
                if self._decoder:
                    self._apply(self._parser.feed(self._decoder.take(last=True)), delta)
                self._apply(self._parser.finalize()[1], delta)
        except Exception:  # The model may write anything, and the parsers share no error class.
            self._parser = None
            delta["content"] = delta.get("content", "") + self._rest()
        return delta

    def _input(self, token: int) -> str | list[int]:
        if token in self._specials:
            self._sampled_specials.add(self._specials[token])
        if self._decoder is None:
            return [token]
        self._decoder.add(token)
        return self._decoder.take(last=False)

    def _apply(self, events: list[Json], delta: Json) -> None:
        for event in events:
            field = event["field"]
            if event["type"] == "region_open":
                self._held_space = None
            elif event["type"] == "region_chunk":
                text = event["text"]
                for special in self._sampled_specials:
                    text = text.replace(special, "")
                if field == _TOOL_CALLS:
                    self._unclosed.append(text)
                    continue
                self._understood.append(text)
                name = _REASONING[0] if field in _REASONING else "content"
                if text := self._stripped(field, text):
                    delta[name] = delta.get(name, "") + text
            elif field == _TOOL_CALLS:
                value = event["value"]
                calls = [_call(each) for each in (value if isinstance(value, list) else [value])]
                delta.setdefault(_TOOL_CALLS, []).extend(calls)
                self._understood += self._unclosed
                self._unclosed = []

    def _stripped(self, field: str, text: str) -> str:
        """transformers strips a region when it closes, by which time a stream has sent it."""
        if not self._fields[field].get("content_args", {}).get("strip", True):
            return text
        if self._held_space is None and not text.strip():
            return ""
        text = text.lstrip() if self._held_space is None else self._held_space + text
        kept = text.rstrip()
        self._held_space = text[len(kept) :]
        return kept

    def _rest(self) -> str:
        """The sample's text after what has been passed on."""
        at = 0
        for text in self._understood:
            if (found := self._text.find(text, at)) >= 0:
                at = found + len(text)
        return (self._held_space or "") + self._text[at:]


def _call(parsed: Any) -> Json:
    function = parsed.get("function", parsed)
    name, arguments = function["name"], function.get("arguments") or {}
    if not isinstance(name, str):
        raise TypeError("A tool's name is a string.")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
