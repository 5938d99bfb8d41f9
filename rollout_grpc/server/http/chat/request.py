"""The request that every dialect's chat is translated to."""

import base64
from dataclasses import dataclass, field
from typing import Any

from rollout_grpc.core.catalog import first_few, quoted
from rollout_grpc.core.chat import Chat
from rollout_grpc.core.generation import SamplingParams, ToolCall
from rollout_grpc.core.limits import MAX_MESSAGES, MAX_TEXT_CHARACTERS, MAX_TOOLS, check_limit
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.state import AppState

Part = str | bytes
"""Text, or an image's file."""


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """Tools, and the choice among them, have the form of OpenAI's chat completions."""

    messages: list[Json]
    """As `Chat` has them, except that a content is a list of `Part`s."""
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    variables: Json = field(default_factory=dict)
    """Of the chat template."""
    add_generation_prompt: bool | None = None
    continues: bool = False
    sampling: SamplingParams = field(default_factory=SamplingParams)
    format_option: str = ""
    """The option that asked for the format in `sampling`, for errors to name."""
    n: int = 1
    top_logprobs: int = 0
    prompt_logprobs: int | None = None
    only_scores: bool = False
    return_prompt_token_ids: bool = False
    return_raw_logprobs: bool = False
    return_entropy: bool = False
    finds_reasoning: bool = True
    """Even without tools, and without a declared response template."""
    object_arguments: bool = False
    """The dialect can give a call's arguments only as an object."""
    stream: bool = False

    def chat(self, state: AppState) -> Chat:
        """Checks the request. Call it off the event loop."""
        self._check_size(state)
        self._check_tool_choice()
        state.backend.codec.check_template_variables(self.variables)
        options = dict(self.variables)
        if self.tools:
            options["tools"] = self.tools
        if self.continues:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.add_generation_prompt is not None:
            options["add_generation_prompt"] = self.add_generation_prompt
        parts = (part for message in self.messages for part in message["content"])
        return Chat(
            messages=[each | {"content": _content(each["content"])} for each in self.messages],
            template_options=options,
            images=tuple(part for part in parts if isinstance(part, bytes)),
            sampling=self.sampling,
            n=self.n,
        )

    def _check_size(self, state: AppState) -> None:
        if not self.messages:
            raise RequestError("The chat has no messages.", field="messages")
        check_limit("messages", len(self.messages), MAX_MESSAGES, "entries", "Send fewer.")
        check_limit("tools", len(self.tools), MAX_TOOLS, "entries", "Send fewer.")
        characters = _characters([self.messages, self.tools, self.variables])
        check_limit("messages", characters, MAX_TEXT_CHARACTERS, "characters", "Send less.")
        # Not the rest: a template may leave it out, as it does the reasoning of earlier turns.
        state.check_fits("messages", _characters([each["content"] for each in self.messages]))

    def _check_tool_choice(self) -> None:
        names, choice = [tool["function"]["name"] for tool in self.tools], self.tool_choice
        if choice not in ("auto", "none") and not names:
            message = "tool_choice asks for a call, but the request has no tools."
            raise RequestError(message, field="tool_choice")
        if isinstance(choice, dict) and (name := choice["function"]["name"]) not in names:
            message = f"tool_choice names {quoted(name)}, but the tools are {first_few(names)}."
            raise RequestError(message, field="tool_choice")


def function(name: str, **fields: Any) -> Json:
    """A tool, or the choice of one."""
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": {"name": name} | given}


def call_json(call: ToolCall) -> Json:
    return {"id": call.id} | function(call.name, arguments=call.arguments)


def effort_variables(effort: str | None, **hints: object) -> Json:
    """Templates take a level, as gpt-oss's does, or a switch, as Qwen's does."""
    thinks = None if effort is None else effort != "none"
    variables = {"reasoning_effort": effort, "enable_thinking": thinks} | hints
    return {name: value for name, value in variables.items() if value is not None}


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """Joins those at the start, since many templates take only one."""
    count = next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))
    parts = [part for message in messages[:count] for part in message["content"]]
    return [{"role": "system", "content": parts}] * bool(count) + messages[count:]


def assistant_message() -> Json:
    """An empty one. A stream may have sent its text in several blocks, which are added up."""
    return {"role": "assistant", "content": [""]}


def add_reasoning(message: Json, text: str) -> None:
    if text:
        message["reasoning_content"] = message.get("reasoning_content", "") + text


def image_at(url: str, where: str) -> bytes:
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise RequestError(
            f"{where} must be a data URL, as in data:image/png;base64,... "
            "The server fetches nothing.",
            field=where,
        )
    return image_of(data, where)


def image_of(data: str, where: str) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError as error:
        raise RequestError(f"{where} is not valid base64: {error}.", field=where) from None


def _content(parts: list[Part]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]


def _characters(value: object) -> int:
    """Of all the strings in a JSON value."""
    if isinstance(value, dict):
        return sum(map(len, value)) + _characters(list(value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
