"""A request of the Responses API as a chat request."""

from rollout_grpc.core.generation import ToolCall
from rollout_grpc.server.http.chat.request import (
    ChatRequest,
    Part,
    add_reasoning,
    assistant_message,
    call_json,
    effort_variables,
    function,
    image_at,
    with_one_system_message,
)
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.responses import schemas
from rollout_grpc.server.http.responses.schemas import (
    FunctionCall,
    FunctionOutput,
    Message,
    Reasoning,
    ResponsesRequest,
    TextPart,
)
from rollout_grpc.server.http.schemas import unsupported

_Output = Message | Reasoning | FunctionCall


def translate(body: ResponsesRequest) -> ChatRequest:
    hints = effort_variables(body.reasoning.effort, verbosity=body.text.verbosity)
    return ChatRequest(
        messages=with_one_system_message(_messages(body)),
        tools=[function(**tool.model_dump(exclude={"type"})) for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        variables=hints | body.chat_template_kwargs,
        sampling=body.params(body.max_output_tokens),
        format_option=body.format_option,
        top_logprobs=body.top_logprobs,
        stream=body.stream,
    )


def _tool_choice(given: object) -> str | Json:
    match given:
        case "auto" | "none" | "required":
            return str(given)
        case {"type": "function", "name": str(name)}:
            return function(name)
    raise unsupported("tool_choice", 'Use "auto", "none", "required" or a named function.')


def _messages(body: ResponsesRequest) -> list[Json]:
    system: Json = {"role": "system", "content": [body.instructions]}
    messages = [system] if body.instructions else []
    if isinstance(body.input, str):
        return [*messages, {"role": "user", "content": [body.input]}]
    return messages + _history(body.input)


def _history(items: list[schemas.Item]) -> list[Json]:
    messages: list[Json] = []
    previous: _Output | None = None
    for at, item in enumerate(items):
        if isinstance(item, FunctionOutput):
            message: Json = {"role": "tool", "content": _parts(item.output, f"input[{at}].output")}
            message["tool_call_id"] = item.call_id
            messages.append(message | ({"name": item.name} if item.name else {}))
            previous = None
        elif isinstance(item, Message) and item.role != "assistant":
            role = "system" if item.role == "developer" else item.role
            messages.append({"role": role, "content": _parts(item.content, f"input[{at}].content")})
            previous = None
        else:
            if previous is None or not _is_same_reply(previous, item):
                messages.append(assistant_message())
            _add(messages[-1], item, f"input[{at}].content")
            previous = item
    return messages


def _is_same_reply(previous: _Output, item: _Output) -> bool:
    """A reply is reasoning, a message and calls. In any other order, our ids tell."""
    if isinstance(item, FunctionCall) or isinstance(previous, Reasoning):
        return True
    if isinstance(item, Message) and isinstance(previous, FunctionCall):
        return True
    replies = [each.id.split("_")[1:-1] for each in (previous, item)]
    return bool(replies[0]) and replies[0] == replies[1]


def _add(message: Json, item: _Output, where: str) -> None:
    if isinstance(item, Reasoning):
        add_reasoning(message, "".join(part.text for part in item.content or item.summary))
    elif isinstance(item, FunctionCall):
        call = ToolCall(item.name, item.arguments, item.call_id)
        message.setdefault("tool_calls", []).append(call_json(call))
    else:
        parts = _parts(item.content, where)
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts):
            raise RequestError(f"{where} is an assistant's, and cannot hold an image.", field=where)
        message["content"][0] += "".join(texts)


def _parts(content: str | list[schemas.Part], where: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [
        part.text
        if isinstance(part, TextPart)
        else image_at(part.image_url, f"{where}[{at}].image_url")
        for at, part in enumerate(content)
    ]
