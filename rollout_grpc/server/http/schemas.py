"""What the requests of all dialects share. An option that no schema has is refused by name."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.server.http.errors import RequestError

T = TypeVar("T")
# Otherwise a million wrong entries make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0)]

ANY = object()
_EMPTY: tuple[object, ...] = ([], {}, "")
# Options that we lack, with the values that ask for nothing. `ANY` cannot change a result.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        (
            *("user", "metadata", "safety_identifier", "service_tier", "cache_salt", "priority"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
            *("output_kind", "continuous_usage_stats", "include_obfuscation", "load_inplace"),
        ),
        (ANY,),
    ),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_tokens"), (0,)),
    **dict.fromkeys(("logit_bias", "suffix", "bad_words", "functions"), _EMPTY),
    **dict.fromkeys(("store", "use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    "echo": (False,),
    "stream": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "detail": ("auto", "high"),
}


class Schema(BaseModel):
    """A null stands for the default, except in the fields of `keeps_null`."""

    model_config = ConfigDict(strict=True, frozen=True)
    keeps_null: ClassVar[tuple[str, ...]] = ("max_tokens",)

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_we_lack(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            neutral = _NEUTRAL.get(name, ())
            if name not in cls.model_fields and not (
                value is None or ANY in neutral or value in neutral
            ):
                raise unsupported(name)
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


class Sampling(Schema):
    n: int = 1
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: TextOr[str] = []
    stop_token_ids: Items[int] = []
    ignore_eos: bool = False
    prompt_logprobs: Count | None = None

    def params(self, max_tokens: int | None) -> SamplingParams:
        signed = self.seed is not None and -(2**63) <= self.seed < 0
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed + 2**64 if self.seed and signed else self.seed,
            stop_token_ids=tuple(self.stop_token_ids),
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
        )


class ModelRequest(Schema):
    model: str = ""
    min_policy_version: int = 0
    request_id: str = ""


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
