"""The JSON that OpenAI's routes take."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from rollout_grpc.server.http.sampling import GroupSampling
from rollout_grpc.server.http.schemas import (
    Count,
    Items,
    ModelRequest,
    Schema,
    StreamOptions,
    Text,
    TextOr,
)


def _form(value: object) -> str:
    """Says which member of a union is meant, so that an error speaks of that one alone."""
    if not isinstance(value, list):
        return "<text>"
    first = value[0] if value else 0
    return "<texts>" if isinstance(first, str) else "<rows>" if isinstance(first, list) else "<ids>"


Prompts = Annotated[
    Text
    | Annotated[Items[str], Tag("<texts>")]
    | Annotated[Items[int], Tag("<ids>")]
    | Annotated[Items[Items[int]], Tag("<rows>")],
    Discriminator(_form),
]


def _count_of(value: object) -> object:
    """vLLM reads true as 1."""
    return (1 if value else None) if isinstance(value, bool) else value


class _OpenAI(GroupSampling, ModelRequest):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionRequest(_OpenAI):
    prompt: Prompts
    max_tokens: int | None = 16
    logprobs: Annotated[Count | None, BeforeValidator(_count_of)] = None
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True


class ImageUrl(Schema):
    url: str


class Part(Schema):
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


class ChatPrompt(Schema):
    messages: Items[Message] = Field(default=[])
    tools: Items[dict[str, Any]] = Field(default=[])
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    reasoning_effort: str | None = None
    verbosity: str | None = None


class ChatCompletionRequest(_OpenAI, ChatPrompt):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
