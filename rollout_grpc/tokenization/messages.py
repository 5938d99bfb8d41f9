"""The chat of a `GenerateRequest`, in the form that chat templates take."""

from typing import Any

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import ChatMessage, GenerateRequest
from rollout_grpc.tokenization.chat_format import TOOL_CALLS, Json
from rollout_grpc.tokenization.formats import read_json


def chat_of(request: GenerateRequest) -> list[Json]:
    messages = request.messages
    counts = [message.image_count + message.parts.count(None) for message in messages]
    if request.images and not any(counts):
        users = [index for index, message in enumerate(messages) if message.role == "user"]
        counts[users[-1] if users else -1] = len(request.images)
    if sum(counts) != len(request.images):
        raise InvalidRequestError(
            f"The messages claim {sum(counts)} images, but the request has {len(request.images)}."
        )
    return list(map(_message, messages, counts))


def _message(message: ChatMessage, images: int) -> Json:
    texts = [None] * (images - message.parts.count(None)) + list(message.parts or [message.content])
    parts = [{"type": "image"} if t is None else {"type": "text", "text": t} for t in texts]
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | ({"id": call.id} if call.id else {})
        for call in message.tool_calls
    ]
    others = {
        "reasoning_content": message.reasoning,
        TOOL_CALLS: calls,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    content = parts if images else "".join(filter(None, texts))
    return {"role": message.role, "content": content} | {k: v for k, v in others.items() if v}


def tools_of(request: GenerateRequest) -> list[Json]:
    tools = [read_json(text, f"tools[{at}]") for at, text in enumerate(request.tools)]
    for at, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InvalidRequestError(
                f'tools[{at}] must be {{"type": "function", "function": {{"name": ...}}}}.',
                f"tools[{at}]",
            )
    return tools


def template_variables(request: GenerateRequest) -> Json:
    field = "chat_template_kwargs"
    variables = read_json(request.chat_template_kwargs or "{}", field)
    if not isinstance(variables, dict):
        raise InvalidRequestError(f"{field} must be a JSON object.", field)
    return variables


def template_options(request: GenerateRequest) -> Json:
    options: dict[str, Any] = {"tools": tools_of(request)} if request.tools else {}
    if request.continue_final_message:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    if request.add_generation_prompt is not None:
        options["add_generation_prompt"] = request.add_generation_prompt
    return options
