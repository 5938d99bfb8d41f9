"""What the requests of all dialects share. An option that no schema has is refused by name."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from rollout_grpc.core.catalog import quoted
from rollout_grpc.server.http.errors import RequestError

T = TypeVar("T")
# Otherwise a million wrong entries make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0)]

Neutral = dict[str, tuple[object, ...]]
"""Options that we lack, with the values that ask for nothing."""
ANY = (object(),)
"""For an option that cannot change a result."""
EMPTY: tuple[object, ...] = ([], {}, "")
_NEUTRAL: Neutral = {
    **dict.fromkeys(
        (
            *("user", "metadata", "safety_identifier", "service_tier", "priority", "store"),
            *("session_id", "cache_salt", "cache_control", "prompt_cache_breakpoint"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
            *("output_kind", "continuous_usage_stats", "include_obfuscation", "load_inplace"),
        ),
        ANY,
    ),
    **dict.fromkeys(("suffix", "functions", "documents", "logits_processors"), EMPTY),
    **dict.fromkeys(("mm_processor_kwargs", "vllm_xargs"), EMPTY),
    **dict.fromkeys(("use_beam_search", "echo", "stream", "add_special_tokens"), (False,)),
    **dict.fromkeys(("spaces_between_special_tokens", "detokenize"), (True,)),
    **dict.fromkeys(("n", "best_of", "length_penalty"), (1,)),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "detail": ("auto", "high"),
}
_WAYS_OUT = {
    **dict.fromkeys(("functions", "function_call"), "Use tools and tool_choice."),
    **dict.fromkeys(
        ("grammar", "guided_grammar", "structural_tag"),
        "Use a JSON schema, a regular expression or a list of choices.",
    ),
    **dict.fromkeys(
        ("previous_response_id", "conversation"),
        "The server stores no responses, so send the whole history as input.",
    ),
    **dict.fromkeys(("truncation", "truncate_prompt_tokens"), "The server never cuts a prompt."),
    "chat_template": "Start the server with --chat-template.",
}


class Schema(BaseModel):
    """A null stands for the default, except in the fields of `keeps_null`."""

    model_config = ConfigDict(strict=True, frozen=True)
    keeps_null: ClassVar[tuple[str, ...]] = ("max_tokens",)
    neutral: ClassVar[Neutral] = {}
    """Beside those of every schema."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_we_lack(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            neutral = cls.neutral.get(name) or _NEUTRAL.get(name, ())
            if name not in known and not (value is None or neutral is ANY or value in neutral):
                raise unsupported(name, _WAYS_OUT.get(name, "Leave it out."))
        return {k: v for k, v in given.items() if v is not None or k in cls.keeps_null}


def unsupported(option: str, way_out: str = "Leave it out.") -> RequestError:
    return RequestError(
        f"The option {quoted(option)} is not supported, and ignoring it could change the result. "
        + way_out,
        code="unsupported_parameter",
        field=option,
    )


def _text_or_list(value: object) -> str:
    return "<list>" if isinstance(value, list) else "<text>"


Text = Annotated[str, Tag("<text>")]
TextOr = Annotated[Text | Annotated[Items[T], Tag("<list>")], Discriminator(_text_or_list)]


def by_type(default: str = "") -> Discriminator:
    """For a union whose members have a `Tag("<their type>")`. Errors leave such steps out."""
    return Discriminator(
        lambda value: f"<{value.get('type') or default}>" if isinstance(value, dict) else None
    )


class ModelRequest(Schema):
    model: str = ""
    min_policy_version: Count = 0
    request_id: str = ""


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
