"""How a model writes reasoning and tool calls, found by trying its chat template.

A format is stated as one of transformers' response templates.
"""

import copy
import json
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

Json = dict[str, Any]

TOOL_CALLS = "tool_calls"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""Clients and templates each use one of these names."""

# A model type for each format that transformers has: calls as JSON, as XML, and Gemma's.
_FAMILIES = ("qwen3", "qwen3_5", "gemma4")
# The template puts one line break on each side of a value. Any other space, such as the
# indentation of code, belongs to the value.
_XML_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"

_PROBE_VALUE = "Lisbon"
_PROBE_CALL: Json = {"name": "locate", "arguments": {"city": _PROBE_VALUE}}
_PROBE_TOOL = {
    "name": "locate",
    "description": "Finds a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Its name."}},
    },
}


class ChatFormat:
    def __init__(self, tokenizer: Any, render: Callable[..., str], model_type: str) -> None:
        """`render` applies the chat template to messages."""
        self._tokenizer, self._render, self._model_type = tokenizer, render, model_type
        self._declared: Json | None = getattr(tokenizer, "response_template", None)

    def response_template(self, *, with_tools: bool) -> Json | None:
        """Without tools, what looks like a call is text."""
        return self._with_tools if with_tools else _without_calls(self._declared)

    @cached_property
    def reasoning_template(self) -> Json | None:
        """For a reply without tools, even where the tokenizer declares no format."""
        return _without_calls(self._declared or self._with_tools)

    @cached_property
    def _with_tools(self) -> Json | None:
        """The first format that reads back a call that the chat template wrote."""
        written = self._write_call(_PROBE_CALL["arguments"])
        if _PROBE_VALUE not in written:  # The template writes no calls, so it cannot decide.
            return self._declared or _family_template(self._model_type)
        candidates = [self._declared, *map(_family_template, _FAMILIES)]
        return next((t for t in candidates if t and self._reads_call(t, written)), self._declared)

    def _write_call(self, arguments: object) -> str:
        call = {"id": "call00001", "type": "function"}
        calls = [call | {"function": _PROBE_CALL | {"arguments": arguments}}]
        chat = [
            {"role": "user", "content": "Where?"},
            {"role": "assistant", "content": "", TOOL_CALLS: calls},
        ]
        tools = [{"type": "function", "function": _PROBE_TOOL}]
        try:
            return self._render(chat, tools=tools, add_generation_prompt=False)
        except Exception:  # A template is a program, and may raise anything.
            return ""

    def _reads_call(self, template: Json, written: str) -> bool:
        try:
            message, _ = self._tokenizer.get_response_parser(template, prefix=written).finalize()
            return bool(message[TOOL_CALLS][-1]["function"] == _PROBE_CALL)
        except Exception:  # transformers' parsers share no error class.
            return False

    def as_history(self, message: Json) -> Json:
        """An assistant's message in the shape that the chat template takes."""
        if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
            message = dict.fromkeys(REASONING_FIELDS, reasoning) | message
        if message.get(TOOL_CALLS):
            calls = [c | {"function": self._function(c["function"])} for c in message[TOOL_CALLS]]
            message = message | {TOOL_CALLS: calls}
        return message

    def _function(self, function: Json) -> Json:
        """Most templates want the arguments as an object, but a policy may write anything."""
        given = arguments = function.get("arguments") or {}
        if isinstance(given, str):
            try:
                arguments = json.loads(given)
                strict_json(arguments)
            except (ValueError, RecursionError):
                arguments = given
        kind = type(arguments) if isinstance(arguments, dict | str) else list
        if kind not in self._argument_types:
            if str in self._argument_types:
                arguments = given if isinstance(given, str) else strict_json(given)
            elif kind is not dict:
                arguments = {"arguments": given}
        return function | {"arguments": arguments}

    @cached_property
    def _argument_types(self) -> set[type]:
        """Those that the chat template writes out. A list stands for all other JSON values."""
        probes = [_PROBE_CALL["arguments"], _PROBE_VALUE, [_PROBE_VALUE]]
        return {type(probe) for probe in probes if _PROBE_VALUE in self._write_call(probe)}


def plainest(message: Json) -> Json:
    """For templates that refuse an empty reply, or reasoning beside both text and a call."""
    if message["role"] != "assistant":
        return message
    if not message.get(TOOL_CALLS):
        return message | {"content": message.get("content") or " "}
    if message.get("content"):
        return {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return message


def strict_json(value: object) -> str:
    """Raises a ValueError for NaN and for half a surrogate pair, which Python's parser takes."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _without_calls(template: Json | None) -> Json | None:
    if template and (fields := {k: v for k, v in template["fields"].items() if k != TOOL_CALLS}):
        return template | {"fields": fields}
    return None


def _family_template(model_type: str) -> Json | None:
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:  # Its serving code is not part of its stable interface.
        return None
    # It takes a config, or in older releases a model. This passes for both.
    config = SimpleNamespace(model_type=model_type)
    either: Any = SimpleNamespace(model_type=model_type, config=config)
    template = copy.deepcopy(get_response_template(None, either))
    options = template["fields"][TOOL_CALLS].get("content_args", {}) if template else {}
    if options.get("tag_pattern", "").startswith("<parameter="):
        options["tag_pattern"] = _XML_PARAMETER
    return template
