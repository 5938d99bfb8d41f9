"""A request of the Messages API as a chat request."""

from dataclasses import replace

from rollout_grpc.core.generation import ToolCall
from rollout_grpc.server.http.anthropic.schemas import (
    Block,
    CountRequest,
    Image,
    MessagesRequest,
    Text,
    Thinking,
    ToolChoice,
    ToolResult,
    ToolUse,
)
from rollout_grpc.server.http.chat.request import (
    ChatRequest,
    Part,
    add_reasoning,
    assistant_message,
    call_json,
    effort_variables,
    function,
    image_of,
    with_one_system_message,
)
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.tokenization.chat_format import strict_json


def translate(body: MessagesRequest) -> ChatRequest:
    return replace(
        translate_prompt(body),
        sampling=body.params(body.max_tokens),
        format_option=body.format_option,
        object_arguments=True,
        stream=body.stream,
    )


def translate_prompt(body: CountRequest) -> ChatRequest:
    messages, thinking = _messages(body), body.thinking
    if messages[-1:] == [assistant_message()]:  # It begins the reply with nothing.
        messages.pop()
    variables = effort_variables(body.output_config.effort, thinking_budget=thinking.budget_tokens)
    if thinking.type != "adaptive":
        variables["enable_thinking"] = thinking.type == "enabled"
    return ChatRequest(
        messages=with_one_system_message(messages),
        tools=[
            function(t.name, description=t.description, parameters=t.input_schema, strict=t.strict)
            for t in body.tools
        ],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        variables=variables | body.chat_template_kwargs,
        continues=bool(messages) and messages[-1]["role"] == "assistant",
    )


def _tool_choice(choice: ToolChoice) -> str | Json:
    if choice.type == "tool":
        return function(choice.name)
    return "required" if choice.type == "any" else choice.type


def _messages(body: CountRequest) -> list[Json]:
    """Neighbours of one role count as one message. A tool's result is a message of its own."""
    system = [body.system] if isinstance(body.system, str) else [t.text for t in body.system]
    messages: list[Json] = [{"role": "system", "content": system}] if body.system else []
    for at, given in enumerate(body.messages):
        role, content = given.role, given.content or ""
        for number, block in enumerate(
            [Text(text=content)] if isinstance(content, str) else content
        ):
            where = f"messages[{at}].content[{number}]"
            if isinstance(block, ToolResult) and role == "user":
                messages.append(_result(block, where))
                continue
            if not (messages and messages[-1]["role"] == role):
                new = assistant_message() if role == "assistant" else {"role": role, "content": []}
                messages.append(new)
            _add(messages[-1], block, where)
    return messages


def _add(message: Json, block: Block, where: str) -> None:
    match message["role"], block:
        case "assistant", Text(text=text):
            message["content"][0] += text
        case "assistant", Thinking(thinking=text):
            add_reasoning(message, text)
        case "assistant", ToolUse(name=name, input=arguments, id=id):
            call = ToolCall(name, strict_json(arguments), id)
            message.setdefault("tool_calls", []).append(call_json(call))
        case "system" | "user", (Text() | Image()) as part:
            message["content"].append(_part(part, where))
        case role, _:
            raise RequestError(f"{where} cannot be part of a message of the {role}.", field=where)


def _result(block: ToolResult, where: str) -> Json:
    given = [Text(text=block.content)] if isinstance(block.content, str) else block.content
    parts = [_part(part, f"{where}.content[{at}]") for at, part in enumerate(given)]
    message = {"role": "tool", "content": parts, "tool_call_id": block.tool_use_id}
    return message | ({"is_error": True} if block.is_error else {})


def _part(block: Text | Image, where: str) -> Part:
    return block.text if isinstance(block, Text) else image_of(block.source.data, f"{where}.source")
