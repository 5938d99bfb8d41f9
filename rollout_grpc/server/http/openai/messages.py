"""OpenAI's messages and tools as a chat request."""

from rollout_grpc.server.http.chat.request import ChatRequest, effort_variables, image_at
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.openai.schemas import ChatPrompt, Message, ToolCall
from rollout_grpc.server.http.schemas import unsupported


def translate(body: ChatPrompt) -> ChatRequest:
    hints = effort_variables(body.reasoning_effort, verbosity=body.verbosity)
    return ChatRequest(
        messages=[_message(each, f"messages[{at}]") for at, each in enumerate(body.messages)],
        tools=[_tool(each, f"tools[{at}]") for at, each in enumerate(body.tools)],
        variables=hints | body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continues=body.continue_final_message,
    )


def function_name(value: object) -> str | None:
    """Of a tool, or of the choice of one."""
    function = value.get("function") if isinstance(value, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _tool(tool: Json, where: str) -> Json:
    if function_name(tool) is None:
        raise RequestError(f"{where} must be a function with a name.", field=where)
    # Templates print a tool whole.
    return _unmarked(tool) | {"function": _unmarked(tool["function"])}


def _unmarked(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name != "cache_control"}


def _message(message: Message, where: str) -> Json:
    result = {name: v for name, v in (message.model_extra or {}).items() if v is not None}
    for name in result.keys() & {"audio", "function_call"}:
        raise unsupported(f"{where}.{name}")
    result["role"] = "system" if message.role == "developer" else message.role
    result["content"] = [message.content or ""]
    if isinstance(message.content, list):
        result["content"] = [
            part.text
            if part.type == "text"
            else image_at(part.image_url.url, f"{where}.content[{at}].image_url")
            for at, part in enumerate(message.content)
        ]
    if message.tool_calls:
        result["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    return result


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})
