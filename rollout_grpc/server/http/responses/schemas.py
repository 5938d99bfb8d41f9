"""The JSON that the Responses API takes."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Tag

from rollout_grpc.server.http.sampling import Formats, NamedSchema, Sampling, schema_format
from rollout_grpc.server.http.schemas import (
    ANY,
    EMPTY,
    Count,
    Items,
    ModelRequest,
    Neutral,
    Schema,
    StreamOptions,
    TextOr,
    by_type,
)


class _Returned(Schema):
    """Clients send our output back with what we and they have noted on it."""

    neutral: ClassVar[Neutral] = dict.fromkeys(
        (
            *("type", "id", "status", "index", "phase", "caller", "created_by", "provider_data"),
            *("annotations", "logprobs", "parsed", "parsed_arguments"),
        ),
        ANY,
    ) | {"async": (False,), "async_": (False,), "encrypted_content": EMPTY}


class TextPart(_Returned):
    text: str


class ImagePart(_Returned):
    image_url: str


Part = Annotated[
    Annotated[TextPart, Tag("<input_text>")]
    | Annotated[TextPart, Tag("<output_text>")]
    | Annotated[ImagePart, Tag("<input_image>")],
    by_type(),
]


class Message(_Returned):
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOr[Part]


class Reasoning(_Returned):
    id: str = ""
    summary: Items[TextPart] = Field(default=[])
    content: Items[TextPart] = Field(default=[])


class FunctionCall(_Returned):
    id: str = ""
    call_id: str
    name: str
    arguments: str


class FunctionOutput(_Returned):
    call_id: str
    name: str = ""
    output: TextOr[Part]


Item = Annotated[
    Annotated[Message, Tag("<message>")]
    | Annotated[Reasoning, Tag("<reasoning>")]
    | Annotated[FunctionCall, Tag("<function_call>")]
    | Annotated[FunctionOutput, Tag("<function_call_output>")],
    by_type("message"),
]


class FunctionTool(Schema):
    neutral: ClassVar[Neutral] = {
        "defer_loading": (False,),
        "async": (False,),
        "allowed_callers": (["direct"],),
    }
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Schema):
    format: TextFormat = TextFormat()
    verbosity: str | None = None


class ReasoningOptions(Schema):
    """The reasoning is returned whole, in place of any summary."""

    neutral: ClassVar[Neutral] = {
        "summary": ANY,
        "generate_summary": ANY,
        "context": ("auto",),
        "mode": ("standard",),
    }
    effort: str | None = None


class ResponsesRequest(Sampling, ModelRequest):
    neutral: ClassVar[Neutral] = {
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": EMPTY,
        "client_metadata": ANY,
        # It counts only hosted tools.
        "max_tool_calls": ANY,
    }
    input: TextOr[Item]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    # Any other type of tool gets its own error, before the fields that only it has.
    tools: Items[Annotated[Annotated[FunctionTool, Tag("<function>")], by_type()]] = Field(
        default=[]
    )
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = Field(default=[])
    top_logprobs: Count = 0
    metadata: dict[str, Any] = Field(default={})
    chat_template_kwargs: dict[str, Any] = Field(default={})
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def formats(self) -> Formats:
        asked = self.text.format
        ours = {} if asked.type == "text" else {"text.format": schema_format(asked.value)}
        return super().formats() | ours
