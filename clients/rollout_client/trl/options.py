"""TRL's sampling options, as the server takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, cast

from rollout_client import GenerateOptions
from rollout_client.calls import generate_message
from rollout_client.prompts import as_token_ids
from rollout_grpc.core.generation import SamplingParams

_SAMPLING = tuple(field.name for field in fields(SamplingParams))
_STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "choice": "choices"}


def sampling_options(settings: Any) -> GenerateOptions:
    """Those that every config of TRL's has, checked."""
    options: dict[str, Any] = {
        "max_tokens": settings.max_completion_length,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k or 0,
        "min_p": getattr(settings, "min_p", None) or 0.0,
        "repetition_penalty": getattr(settings, "repetition_penalty", 1.0),
        # TRL tells a finished reply from a cut one by its last token, so only its ids may stop.
        "ignore_eos": True,
    }
    SamplingParams(**options)
    return cast(GenerateOptions, options)


def batch_options(
    settings: Any, regex: str | None, eos_token_ids: Sequence[int]
) -> GenerateOptions:
    """With `generation_kwargs`, which override the others as they do in TRL."""
    given = generation_kwargs(settings, regex)
    # As in vLLM, the end of a sequence stops a sample whatever else does.
    stops = [] if given.pop("ignore_eos", False) else list(eos_token_ids)
    stops += as_token_ids("stop_token_ids", given.pop("stop_token_ids", ()))
    given["stop_token_ids"] = tuple(dict.fromkeys(stops))
    options = cast(GenerateOptions, {**sampling_options(settings), **given})
    generate_message([0], options, stream=False)
    return options


def generation_kwargs(settings: Any, regex: str | None) -> dict[str, Any]:
    """Under the server's names, with the config's `regex`, and less those that are None."""
    given = _set(getattr(settings, "generation_kwargs", None) or {})
    structured = given.pop("structured_outputs", {})
    if not isinstance(structured, Mapping) or _set(structured).keys() - _STRUCTURED_OUTPUTS:
        raise ValueError(
            f"generation_kwargs has {structured!r:.80} as structured_outputs, which must be a dict "
            "with 'json', 'regex' or 'choice'."
        )
    formats = [(_STRUCTURED_OUTPUTS[key], value) for key, value in _set(structured).items()]
    for name, value in [*formats, *_set({"regex": regex}).items()]:
        if given.setdefault(name, value) != value:
            raise ValueError(f"The config gives two values for {name}. Leave out one of them.")
    if unknown := given.keys() - _SAMPLING:
        raise ValueError(
            f"generation_kwargs has {min(unknown)!r}, which is no sampling option of the server. "
            f"It takes {', '.join(_SAMPLING)} and structured_outputs."
        )
    return given


def _set(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
