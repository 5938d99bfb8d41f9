"""The JSON that the routes take. An option that is not here is refused by its name."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.server.http.failures import Refusal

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


class Body(BaseModel):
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


def unsupported(option: str, way_out: str = "Leave it out.") -> Refusal:
    return Refusal(
        f"The option {quoted(option)} is not supported, and ignoring it could change the result. "
        + way_out,
        code="unsupported_parameter",
        field=option,
    )


def _form(value: object) -> str:
    """Says which member of a union is meant, so that an error speaks of that one alone."""
    if not isinstance(value, list):
        return "<text>"
    first = value[0] if value else 0
    return "<texts>" if isinstance(first, str) else "<rows>" if isinstance(first, list) else "<ids>"


def _text_or_list(value: object) -> str:
    return "<list>" if isinstance(value, list) else "<text>"


_Text = Annotated[str, Tag("<text>")]
TextOr = Annotated[_Text | Annotated[Items[T], Tag("<list>")], Discriminator(_text_or_list)]
Prompts = Annotated[
    _Text
    | Annotated[Items[str], Tag("<texts>")]
    | Annotated[Items[int], Tag("<ids>")]
    | Annotated[Items[Items[int]], Tag("<rows>")],
    Discriminator(_form),
]


class Sampling(Body):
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


class Addressed(Body):
    model: str = ""
    min_policy_version: int = 0
    request_id: str = ""


class StreamOptions(Body):
    include_usage: bool = False


class _OpenAI(Sampling, Addressed):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionBody(_OpenAI):
    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: Count | None = None
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True


class ImageUrl(Body):
    url: str


class Part(Body):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl = ImageUrl(url="")


class CalledFunction(BaseModel):
    name: str
    arguments: Any = ""


class ToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction


class Message(BaseModel):
    """Clients send our replies back with fields of their own. The chat template gets them all."""

    model_config = ConfigDict(strict=True, extra="allow")
    role: str
    content: TextOr[Part] | None = None
    tool_calls: Items[ToolCall] | None = None


class ChatBody(_OpenAI):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Items[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class TokenSampling(Sampling):
    max_tokens: int | None = 16
    logprobs: Count | None = None


class TokensBody(Addressed):
    token_ids: Items[int]
    sampling_params: TokenSampling = TokenSampling()


class AdapterName(Body):
    lora_name: Annotated[str, Field(min_length=1)]


class AdapterFolder(AdapterName):
    lora_path: str


class AbortBody(Body):
    request_ids: Items[Annotated[str, Field(min_length=1)]] | None = None
