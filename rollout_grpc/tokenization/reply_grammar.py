"""A grammar for an assistant's whole reply: free reasoning, then an answer or tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

from llguidance import LLMatcher

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import Grammar, SamplingParams
from rollout_grpc.core.limits import MAX_GRAMMAR_CHARACTERS, check_limit
from rollout_grpc.tokenization import formats
from rollout_grpc.tokenization.argument_grammar import PairGrammar
from rollout_grpc.tokenization.lark import NOTHING, SOME_TEXT, Lark
from rollout_grpc.tokenization.reply_layout import Calls

if TYPE_CHECKING:  # It imports transformers, which waits until the server listens.
    from rollout_grpc.tokenization.tokenizer import TextCodec

_MODES = ("auto", "none", "required")
_TAIL_TOKENS = 48
_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def reply_grammar(
    codec: TextCodec,
    prompt: Sequence[int],
    params: SamplingParams,
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    tool_choice: str | Mapping[str, Any] = "auto",
    parallel_tool_calls: bool = True,
    continues: bool = False,
    answer_field: str = "",
) -> Grammar | None:
    """None if nothing is constrained. Call it off the event loop.

    `tools` and `tool_choice` are as in OpenAI's chat completions; the latter may also be a tool's
    name. `answer_field` is what errors call the format of `params`.
    """
    offered = _offered(tools, tool_choice)
    must_call = tool_choice not in ("auto", "none")
    if not (must_call or params.has_format or any(f.get("strict") for f in offered.values())):
        return None
    field = (answer_field or formats.format_field(params)) if params.has_format else "tools"
    lark, layout = Lark(codec.tags), codec.reply_layout
    calls = _layout_of_calls(codec, continues) if offered else None
    opening = NOTHING if continues else lark.text(layout.answer_open)
    # The lexer reads as far as it can, so an answer and a call that begin alike must be cut alike.
    alike = bool(calls and calls.open.startswith("{"))
    answer = formats.format_rule(params, field, one_line=alike) if params.has_format else ""
    options = [f"{opening} answer"] if answer and not must_call else []
    if calls:
        several = parallel_tool_calls and tool_choice in _MODES
        body = _calls(lark, calls, offered, several)
        if must_call or answer or layout.answer_open:
            options.append(f"{_as_json(calls.open) if alike else lark.text(calls.open)} {body}")
        else:
            trigger = calls.open.split()[0]
            rest = lark.text(calls.open.partition(trigger)[2])
            options.append(f"{lark.up_to(trigger)} {rest} {body}")
        if not (must_call or answer):
            options.append(f"{opening} {lark.terminal(SOME_TEXT)}?")
    source = lark.source(f"{_reasoning(lark, codec, prompt, continues)} {lark.either(options)}")
    return Grammar(f"{source}\nanswer: {answer}" if answer else source, field)


def _offered(
    tools: Sequence[Mapping[str, Any]], choice: str | Mapping[str, Any]
) -> dict[int, Mapping[str, Any]]:
    """The functions that may be called, by their place in `tools`."""
    functions = {at: tool["function"] for at, tool in enumerate(tools)}
    if choice == "required" and not tools:
        raise InvalidRequestError("tool_choice is required, but there are no tools.", "tool_choice")
    if choice in _MODES:
        return {} if choice == "none" else functions
    named = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
    name = named.get("name") if isinstance(named, Mapping) else None
    if chosen := {at: function for at, function in functions.items() if function["name"] == name}:
        return chosen
    raise InvalidRequestError(
        'tool_choice must be "auto", "none", "required" or one of the tools, and no tool is '
        f"called {quoted(str(name))}.",
        "tool_choice",
    )


def _layout_of_calls(codec: TextCodec, continues: bool) -> Calls:
    if continues:
        raise InvalidRequestError(
            "continue_final_message cannot go with tool calls that are constrained, since the "
            'message may end inside one. Set tool_choice to "none", or begin a new message.',
            "continue_final_message",
        )
    calls = codec.reply_layout.calls
    if calls is None or not calls.open.strip():
        raise formats.unenforceable(
            "tools",
            "the server cannot tell how this model's chat template writes a call. Leave out "
            'strict and any format, and set tool_choice to "auto"',
        )
    return calls


def _reasoning(lark: Lark, codec: TextCodec, prompt: Sequence[int], continues: bool) -> str:
    """The prompt may have begun the reasoning, or ended it, or left it to the model."""
    layout = codec.reply_layout
    if (style := layout.reasoning) is None:
        return NOTHING
    tail = list(prompt if continues else prompt[-_TAIL_TOKENS:])
    text = cast(Any, codec.tokenizer).decode(tail, clean_up_tokenization_spaces=False).rstrip()
    thought = f"{lark.up_to(style.close)} {lark.text(style.resume)}"
    if continues:
        ended = max(text.rfind(style.close), text.rfind(layout.turn_start.rstrip() or style.close))
        if text.rfind(style.open.rstrip()) > ended:
            return f"{thought} {lark.text(layout.answer_open)}"
        return NOTHING
    if text.endswith(style.open.rstrip()):
        return thought
    if text.endswith(style.close):
        return NOTHING
    return f"({lark.text(style.lead + style.open)} {thought})?"


def _calls(lark: Lark, calls: Calls, functions: dict[int, Mapping[str, Any]], several: bool) -> str:
    """From the first call's name to the end of the reply."""
    options = []
    for at, function in functions.items():
        name, field = function["name"], f"tools[{at}]"
        if not re.fullmatch(r"[\w.:/-]+", name):
            raise formats.unenforceable(field, f"no call can have the name {quoted(name)}")
        try:
            arguments = _arguments(lark, calls, function.get("parameters"), field)
        except InvalidRequestError:
            if function.get("strict"):
                raise
            arguments = _arguments(lark, calls, _ANY_ARGUMENTS, field)
        options.append(f"{lark.text(name + calls.middle)} {arguments}")
    call = lark.either(options)
    more = f"({lark.text(calls.between)} {call})*" if several and calls.between else ""
    return f"{call} {more} {lark.text(calls.close)}"


def _arguments(lark: Lark, calls: Calls, parameters: object, field: str) -> str:
    text = json.dumps(parameters or _NO_ARGUMENTS)
    check_limit(field, len(text), MAX_GRAMMAR_CHARACTERS, "characters", "Shorten its parameters.")
    schema = formats.checked_schema(formats.read_json(text, field), field)
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise formats.unenforceable(field, "its parameters must have the type object")
    rule = formats.json_rule(schema | {"type": "object"}, one_line=True)
    if fault := _fault(rule):
        raise formats.unenforceable(field, fault)
    if calls.pairs is None:
        return lark.rule(rule)
    return PairGrammar(lark, calls.pairs, schema, field).arguments()


@lru_cache(256)
def _fault(rule: str) -> str:
    """An agent sends the same tools with every turn."""
    _, faults = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return formats.cause_of(faults[0]) if faults else ""


def _as_json(text: str) -> str:
    return " ".join(map(formats.literal, re.findall(r'"[^"]*"|[:,] ?|.', text)))
