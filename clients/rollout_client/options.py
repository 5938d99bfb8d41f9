"""The forms in which people hold the options of `generate`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from rollout_client.prompts import as_json, as_text, as_token_ids
from rollout_grpc.core.errors import InvalidRequestError

JsonSchema: TypeAlias = str | Mapping[str, Any] | type

_TOOL_MODES = ("auto", "none", "required")


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As `SamplingParams` and `GenerateRequest` hold them, less those that are None."""
    return {
        name: _CONVERSIONS[name](name, value) if name in _CONVERSIONS else value
        for name, value in options.items()
        if value is not None
    }


def _switch(name: str, value: object) -> bool:
    if value not in (True, False):
        raise InvalidRequestError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _texts(name: str, value: Any) -> tuple[str, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return tuple(as_text(name, text) for text in (value if several else [value]))


def _not_empty(convert: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    """On the wire, an empty value is the same as none."""

    def checked(name: str, value: object) -> Any:
        if not (plain := convert(name, value)):
            raise InvalidRequestError(f"{name} is empty. To allow anything, leave it out.", name)
        return plain

    return checked


def _choices(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        raise InvalidRequestError(f"{name} must be a list of strings, not one string.", name)
    return _texts(name, value)


def _schema(name: str, value: Any) -> str:
    return as_json(name, getattr(value, "model_json_schema", lambda: value)())


def _logit_bias(name: str, value: object) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping):
        raise InvalidRequestError(f"{name} must map token ids to numbers, not be {value!r:.60}.")
    # In JSON and in OpenAI's API the ids are strings.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in value]
    return tuple(zip(as_token_ids(name, keys), value.values(), strict=True))


def _tools(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise InvalidRequestError(f"{name} must be a list, not {value!r:.60}.", name)
    return tuple(as_json(f"{name}[{at}]", tool) for at, tool in enumerate(value))


def _tool_choice(name: str, value: object) -> str:
    if not isinstance(value, Mapping):
        return as_text(name, value)
    function = value.get("function", value)
    tool = as_text(
        f"{name}'s name", function.get("name") if isinstance(function, Mapping) else None
    )
    if tool in _TOOL_MODES:
        raise InvalidRequestError(f"{name} cannot name a tool that is called {tool!r}.", name)
    return tool


_SWITCHES = (
    "ignore_eos",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "return_sampling_mask",
    "return_raw_logprobs",
    "return_entropy",
    "return_prompt_token_ids",
    "return_routed_experts",
    "parallel_tool_calls",
    "continue_final_message",
    "add_generation_prompt",
    "parse_reply",
)
_CONVERSIONS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(_SWITCHES, _switch),
    "adapter": as_text,
    "request_id": as_text,
    "stop": _texts,
    "stop_token_ids": as_token_ids,
    "bad_words": _texts,
    "logit_bias": _logit_bias,
    "allowed_token_ids": _not_empty(as_token_ids),
    "json_schema": _not_empty(_schema),
    "regex": _not_empty(as_text),
    "choices": _not_empty(_choices),
    "tools": _tools,
    "tool_choice": _tool_choice,
    "chat_template_kwargs": as_json,
}
