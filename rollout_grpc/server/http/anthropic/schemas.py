"""The JSON that the Messages API takes."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Tag

from rollout_grpc.server.http.sampling import Formats, Sampling, schema_format
from rollout_grpc.server.http.schemas import (
    ANY,
    EMPTY,
    Items,
    ModelRequest,
    Neutral,
    Schema,
    TextOr,
    by_type,
)


class _Block(Schema):
    """Clients send our blocks back with what they have noted on them."""

    neutral: ClassVar[Neutral] = {
        **dict.fromkeys(("type", "signature", "caller", "parsed_output", "index"), ANY),
        "citations": EMPTY,
    }


class Text(_Block):
    text: str


class Base64(_Block):
    media_type: str = ""
    data: str


class Image(_Block):
    source: Annotated[Annotated[Base64, Tag("<base64>")], by_type()]


class Thinking(_Block):
    thinking: str


class ToolUse(_Block):
    id: str
    name: str
    input: dict[str, Any]


_Text = Annotated[Text, Tag("<text>")]
_Image = Annotated[Image, Tag("<image>")]


class ToolResult(_Block):
    tool_use_id: str
    content: TextOr[Annotated[_Text | _Image, by_type()]] = ""
    is_error: bool = False


Block = Annotated[
    _Text
    | _Image
    | Annotated[Thinking, Tag("<thinking>")]
    | Annotated[ToolUse, Tag("<tool_use>")]
    | Annotated[ToolResult, Tag("<tool_result>")],
    by_type(),
]


class Message(Schema):
    role: Literal["system", "user", "assistant"]
    content: TextOr[Block]


class Tool(Schema):
    neutral: ClassVar[Neutral] = {
        **dict.fromkeys(("type", "eager_input_streaming"), ANY),
        **{"defer_loading": (False,), "allowed_callers": (["direct"],), "input_examples": EMPTY},
    }
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Schema):
    type: Literal["enabled", "adaptive", "disabled"] = "adaptive"
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Schema):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputOptions(Schema):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(Sampling, ModelRequest):
    neutral: ClassVar[Neutral] = {
        **dict.fromkeys(("speed", "inference_geo"), ANY),
        "context_management": (
            *({}, {"edits": []}),
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
    }
    messages: Annotated[Items[Message], Field(min_length=1)]
    system: TextOr[Annotated[_Text, by_type()]] = ""
    tools: Items[Annotated[Annotated[Tool, Tag("<custom>")], by_type("custom")]] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputOptions = OutputOptions()
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def formats(self) -> Formats:
        asked = self.output_config.format
        ours = {"output_config.format": schema_format(asked.value)} if asked else {}
        return super().formats() | ours


class MessagesRequest(CountRequest):
    max_tokens: int | None = None
    stop: Items[str] = Field(default=[], alias="stop_sequences")
    stream: bool = False
