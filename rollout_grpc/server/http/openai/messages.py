"""OpenAI's messages as the tokens and images of a prompt."""

from __future__ import annotations

import base64
import inspect
from typing import TYPE_CHECKING, Any

from rollout_grpc.core.limits import MAX_MESSAGES, MAX_TEXT_CHARACTERS, check_limit
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.openai.schemas import ChatRequest, Message, ToolCall
from rollout_grpc.server.http.schemas import unsupported
from rollout_grpc.server.http.state import AppState

if TYPE_CHECKING:  # It imports transformers, which waits until the server listens.
    from rollout_grpc.tokenization.tokenizer import TextCodec


def render(body: ChatRequest, state: AppState) -> tuple[tuple[int, ...], tuple[bytes, ...]]:
    _check_size(body, state)
    codec = state.backend.codec
    images: list[bytes] = []
    chat = [_message(each, f"messages[{at}]", images) for at, each in enumerate(body.messages)]
    options = _template_variables(body, codec)
    if body.tools:
        options["tools"] = body.tools
    if body.continue_final_message:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    if body.add_generation_prompt is not None:
        options["add_generation_prompt"] = body.add_generation_prompt
    return codec.encode_chat(chat, **options), tuple(images)


def _check_size(body: ChatRequest, state: AppState) -> None:
    check_limit("messages", len(body.messages), MAX_MESSAGES, "entries", "Send fewer.")
    contents = [message.content or "" for message in body.messages]
    texts = [c if isinstance(c, str) else [part.text for part in c] for c in contents]
    others = [message.model_dump(exclude={"content"}) for message in body.messages]
    characters = _characters([texts, others, body.tools, body.chat_template_kwargs])
    check_limit("messages", characters, MAX_TEXT_CHARACTERS, "characters", "Send less.")
    # Not the others: a template may leave them out, as it does the reasoning of earlier turns.
    state.check_fits("messages", _characters(texts))


def _characters(value: object) -> int:
    """Of all the strings in a JSON value."""
    if isinstance(value, dict):
        return sum(map(len, value)) + _characters(list(value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _template_variables(body: ChatRequest, codec: TextCodec) -> dict[str, Any]:
    """A caller may set a template's variables, but not bring a template, which is a program."""
    from transformers import PreTrainedTokenizerBase

    functions = PreTrainedTokenizerBase.apply_chat_template, type(codec).encode_chat
    for name in (name for each in functions for name in inspect.signature(each).parameters):
        if name in body.chat_template_kwargs:
            raise unsupported(f"chat_template_kwargs.{name}")
    return dict(body.chat_template_kwargs)


def _message(message: Message, where: str, images: list[bytes]) -> dict[str, Any]:
    result = {name: v for name, v in (message.model_extra or {}).items() if v is not None}
    for name in result.keys() & {"audio", "function_call"}:
        raise unsupported(f"{where}.{name}")
    result["role"] = "system" if message.role == "developer" else message.role
    result["content"] = content = message.content or ""
    if isinstance(content, list):
        urls = {at: part.image_url.url for at, part in enumerate(content) if part.type != "text"}
        images += [_image(url, f"{where}.content[{at}].image_url") for at, url in urls.items()]
        parts = [
            {"type": "image"} if at in urls else {"type": "text", "text": part.text}
            for at, part in enumerate(content)
        ]
        result["content"] = parts if urls else "\n".join(part.text for part in content)
    if message.tool_calls:
        result["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    return result


def _image(url: str, where: str) -> bytes:
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise RequestError(
            f"{where} must be a data URL, as in data:image/png;base64,... "
            "The server fetches nothing.",
            field=where,
        )
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError as error:
        raise RequestError(f"{where} is not valid base64: {error}.", field=where) from None


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})
