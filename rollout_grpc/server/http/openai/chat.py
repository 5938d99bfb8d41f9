"""Chat completions."""

import asyncio
import secrets
from collections import Counter

from fastapi import Response

from rollout_grpc.core.generation import FinishReason
from rollout_grpc.server.http import logprobs, responses
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.generation import Generation, Piece
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.openai import messages
from rollout_grpc.server.http.openai.schemas import ChatRequest
from rollout_grpc.server.http.responses import Choices
from rollout_grpc.server.http.schemas import unsupported
from rollout_grpc.server.http.state import AppState, State
from rollout_grpc.tokenization.reply_parser import ReplyDelta, ReplyParser, ToolCall

_LIFTED = "prompt_token_ids", "prompt_logprobs"
_UNCONSTRAINED = "This server does not constrain what the model writes."


async def chat(body: ChatRequest, state: State) -> Response:
    """OpenAI's chat completions, with vLLM's extensions."""
    _check(body)
    (prompt, images), choices = await asyncio.to_thread(
        lambda: (messages.render(body, state), _ChatChoices(state, body))
    )
    if images and body.prompt_logprobs is not None:
        raise unsupported("prompt_logprobs", "With images, score over gRPC.")
    limits = [limit for limit in (body.max_completion_tokens, body.max_tokens) if limit is not None]
    generation = Generation(state, body, body, "chatcmpl")
    pieces = generation.pieces(
        [prompt],
        max_tokens=min(limits, default=None),
        score_k=body.prompt_logprobs,
        images=images,
        chat_reply=not body.continue_final_message,
        top_logprobs=body.top_logprobs,
        # Only the backend knows how many tokens the images take.
        return_prompt_token_ids=body.return_token_ids
        or (bool(images) and body.stream_options.continuous_usage_stats),
        stream=body.stream,
    )
    if body.stream:
        kind, options = "chat.completion.chunk", body.stream_options
        return responses.event_stream(generation, kind, pieces, choices.shape, options, *_LIFTED)
    return await responses.json_response(
        generation, "chat.completion", pieces, choices.shape, *_LIFTED
    )


def _check(body: ChatRequest) -> None:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", field="top_logprobs")
    if body.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", f'{_UNCONSTRAINED} Use "auto" or "none".')
    for at, tool in enumerate(body.tools):
        function = tool.get("function")
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise RequestError(f"tools[{at}] must be a function with a name.", field=f"tools[{at}]")
        if function.get("strict"):
            raise unsupported(f"tools[{at}].function.strict", f"{_UNCONSTRAINED} Set it to false.")


class _ChatChoices(Choices):
    def __init__(self, state: AppState, body: ChatRequest) -> None:
        super().__init__(
            state.token_text,
            body.prompt_logprobs,
            with_ids=body.return_token_ids,
            as_ids=body.return_tokens_as_token_ids,
        )
        self._body, self._codec = body, state.backend.codec
        with_tools = bool(body.tools) and body.tool_choice != "none"
        self._template = self._codec.chat_format.response_template(with_tools=with_tools)
        if with_tools and "tool_calls" not in (self._template or {}).get("fields", ()):
            raise unsupported(
                "tools",
                "The server cannot read tool calls in the format of this model's chat template. "
                "Save the tokenizer with a response_template (trl.chat_template_utils."
                'add_response_schema has many), or set tool_choice to "none".',
            )
        self._parsers: dict[int, ReplyParser | None] = {}
        self._calls: Counter[int] = Counter()

    def shape(self, piece: Piece) -> Json:
        body, sample, choice = self._body, piece.sample, self.common(piece)
        message: Json = {} if piece.choice in self._parsers else {"role": "assistant"}
        delta = self._delta(piece)
        if calls := self._tool_calls(piece.choice, delta.tool_calls):
            message["tool_calls"] = calls
        if delta.reasoning or not body.stream:
            message |= dict.fromkeys(("reasoning", "reasoning_content"), delta.reasoning or None)
        if self._calls[piece.choice] and sample.finish_reason is FinishReason.STOP:
            choice["finish_reason"] = "tool_calls"
        if body.logprobs:
            choice["logprobs"] = logprobs.for_chat(sample, self.name_of, self.token_text)
        if body.stream:
            return choice | {"delta": message | {"content": delta.content}}
        return choice | {"message": message | {"content": delta.content or (None if calls else "")}}

    def _delta(self, piece: Piece) -> ReplyDelta:
        if piece.choice not in self._parsers:
            self._parsers[piece.choice] = self._parser(piece)
        parser = self._parsers[piece.choice]
        if piece.sample.finish_reason:
            del self._parsers[piece.choice]
        return parser.delta(piece.sample) if parser else ReplyDelta(piece.sample.text)

    def _parser(self, piece: Piece) -> ReplyParser | None:
        if self._template is None:
            return None
        return ReplyParser(
            self._codec,
            self._template,
            piece.prompt,
            tools=self._body.tools,
            stop=self._body.params(None).stop,
            continues=self._body.continue_final_message,
        )

    def _tool_calls(self, choice: int, calls: list[ToolCall]) -> list[Json]:
        earlier = self._calls[choice]
        if not self._body.parallel_tool_calls:
            calls = calls[: 1 - earlier]
        self._calls[choice] += len(calls)
        return [
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
            | ({"index": index} if self._body.stream else {})
            for index, call in enumerate(calls, earlier)
        ]
