"""Chat completions."""

import asyncio
from dataclasses import replace

from fastapi import Response

from rollout_grpc.core.generation import FinishReason
from rollout_grpc.server.http import logprobs
from rollout_grpc.server.http.chat.answer import Answer
from rollout_grpc.server.http.chat.request import ChatRequest, call_json, function
from rollout_grpc.server.http.choices import Choices, event_stream, json_response
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.generation import Piece
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.openai import messages
from rollout_grpc.server.http.openai.schemas import ChatCompletionRequest
from rollout_grpc.server.http.schemas import unsupported
from rollout_grpc.server.http.state import AppState, Episode, State

_LIFTED = "prompt_token_ids", "prompt_logprobs"


async def chat(body: ChatCompletionRequest, state: State, episode: Episode) -> Response:
    """OpenAI's chat completions, with vLLM's extensions."""
    answer = Answer(state, episode, body, await asyncio.to_thread(_translate, body), "chatcmpl-")
    generation, pieces, shape = answer.generation, answer.pieces(), _ChatChoices(state, body).shape
    if body.stream:
        kind, options = "chat.completion.chunk", body.stream_options
        return event_stream(generation, kind, pieces, shape, options, *_LIFTED)
    return await json_response(generation, "chat.completion", pieces, shape, *_LIFTED)


def _translate(body: ChatCompletionRequest) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", field="top_logprobs")
    limits = [limit for limit in (body.max_completion_tokens, body.max_tokens) if limit is not None]
    max_tokens = min(limits, default=None)
    only_scores = max_tokens == 0 and body.prompt_logprobs is not None
    return replace(
        messages.translate(body),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        sampling=body.params(1 if only_scores else max_tokens),
        format_option=body.format_option,
        n=body.n,
        top_logprobs=body.top_logprobs,
        prompt_logprobs=body.prompt_logprobs,
        only_scores=only_scores,
        return_prompt_token_ids=body.return_token_ids,
        return_raw_logprobs=body.return_raw_logprobs,
        return_entropy=body.return_entropy,
        finds_reasoning=not body.include_reasoning,
        stream=body.stream,
    )


def _tool_choice(given: object) -> str | Json:
    if given in ("auto", "none", "required"):
        return str(given)
    if (name := messages.function_name(given)) is None:
        raise unsupported("tool_choice", 'Use "auto", "none", "required" or a named function.')
    return function(name)


class _ChatChoices(Choices):
    def __init__(self, state: AppState, body: ChatCompletionRequest) -> None:
        super().__init__(
            state.token_text,
            body,
            with_ids=body.return_token_ids,
            as_ids=body.return_tokens_as_token_ids,
        )
        self._body = body
        self._calls: dict[int, int] = {}

    def shape(self, piece: Piece) -> Json:
        body, sample, choice = self._body, piece.sample, self.common(piece)
        message: Json = {} if piece.choice in self._calls else {"role": "assistant"}
        calls = [
            call_json(call) | ({"index": index} if body.stream else {})
            for index, call in enumerate(sample.tool_calls, self._calls.setdefault(piece.choice, 0))
        ]
        self._calls[piece.choice] += len(calls)
        if calls:
            message["tool_calls"] = calls
        reasoning = sample.reasoning if body.include_reasoning else ""
        if reasoning or not body.stream:
            message |= dict.fromkeys(("reasoning", "reasoning_content"), reasoning or None)
        if self._calls[piece.choice] and sample.finish_reason is FinishReason.STOP:
            choice["finish_reason"] = "tool_calls"
        if body.logprobs:
            choice["logprobs"] = logprobs.for_chat(sample, self.name_of, self.token_text)
        content = sample.content or (None if calls and not body.stream else "")
        return choice | {"delta" if body.stream else "message": message | {"content": content}}
