"""A chat request, from its prompt to its parsed replies, in an episode or outside one."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace

from rollout_grpc.core.chat import Chat, Conversation, Turn
from rollout_grpc.core.generation import (
    GenerateRequest,
    Sample,
    SamplingParams,
    ToolCall,
    TopLogprobs,
)
from rollout_grpc.server.http.chat.request import ChatRequest, call_json
from rollout_grpc.server.http.generation import Generation, Piece, joined, whole
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.schemas import ModelRequest, unsupported
from rollout_grpc.server.http.state import AppState
from rollout_grpc.tokenization.chat_format import strict_json
from rollout_grpc.tokenization.replies import Replies
from rollout_grpc.tokenization.reply_grammar import reply_grammar


class Answer:
    """The samples of its pieces have their content, reasoning and tool calls."""

    _replies: Replies

    def __init__(
        self,
        state: AppState,
        episode: Conversation | None,
        body: ModelRequest,
        request: ChatRequest,
        id_prefix: str,
    ) -> None:
        self.generation = Generation(state, body, id_prefix)
        self._state, self._episode, self._body, self._request = state, episode, body, request

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        """Unless the request streams, one for each choice."""
        asked, episode = self._request, self._episode
        chat = await asyncio.to_thread(asked.chat, self._state)
        if asked.prompt_logprobs is not None and episode:
            raise unsupported("prompt_logprobs", "An episode's key can only sample.")
        if asked.prompt_logprobs is not None and chat.images:
            raise unsupported("prompt_logprobs", "With images, score over gRPC.")
        async with episode.turn(chat) if episode else self._rendered(chat) as turn:
            request = await asyncio.to_thread(self._prepare, turn.request)
            pieces = self.generation.run(
                [request], asked.prompt_logprobs, only_scores=asked.only_scores
            )
            async with aclosing(self._read(pieces, turn)) as read:
                async for piece in read:
                    yield self._as_asked(piece)

    @contextlib.asynccontextmanager
    async def _rendered(self, chat: Chat) -> AsyncIterator[Turn]:
        state, body = self._state, self._body
        adapter = await state.adapter_for(body.model, may_come=body.min_policy_version > 0)
        request = GenerateRequest(
            prompt_token_ids=await _encode(state, chat),
            images=chat.images,
            sampling=chat.sampling,
            n=chat.n,
            adapter=adapter,
            request_id=self.generation.id,
        )
        yield _Unrecorded(request)

    def _prepare(self, request: GenerateRequest) -> GenerateRequest:
        asked, codec, prompt = self._request, self._state.backend.codec, request.prompt_token_ids
        options: Json = {
            "tools": asked.tools,
            "tool_choice": asked.tool_choice,
            "parallel_tool_calls": asked.parallel_tool_calls,
            "continues": asked.continues,
        }
        params = request.sampling
        self._replies = Replies(
            codec, prompt, params, finds_reasoning=asked.finds_reasoning, **options
        )
        # Only the backend knows how many tokens the images take.
        wants_prompt = asked.return_prompt_token_ids or (asked.stream and bool(request.images))
        return replace(
            request,
            grammar=reply_grammar(
                codec, prompt, params, answer_field=asked.format_option, **options
            ),
            chat_reply=not asked.continues,
            min_policy_version=max(self._body.min_policy_version, request.min_policy_version),
            top_logprobs=max(asked.top_logprobs, request.top_logprobs),
            return_prompt_token_ids=wants_prompt or request.return_prompt_token_ids,
            return_raw_logprobs=asked.return_raw_logprobs or request.return_raw_logprobs,
            return_entropy=asked.return_entropy or request.return_entropy,
            stream=asked.stream,
        )

    async def _read(
        self, pieces: AsyncGenerator[Piece, None], turn: Turn
    ) -> AsyncGenerator[Piece, None]:
        if not self._request.stream:
            choices = await asyncio.to_thread(list, map(self._parsed, await whole(pieces)))
            for piece in choices:
                turn.record(piece.sample, _message(piece.sample))
            for piece in choices:
                yield piece
            return
        held: dict[int, list[Piece]] = {}
        async with aclosing(pieces):
            async for raw in pieces:
                piece = await raw.apply(self._parsed, slow=raw.choice not in held)
                parts = held.setdefault(piece.choice, [])
                if self._episode:
                    parts.append(piece)
                    if piece.sample.finish_reason:
                        sample = joined(held.pop(piece.choice)).sample
                        turn.record(sample, _message(sample))
                yield piece

    def _parsed(self, piece: Piece) -> Piece:
        sample = self._replies.parsed(piece.sample)
        self.generation.reasoning_tokens = self._replies.reasoning_tokens
        if self._request.object_arguments and sample.tool_calls:
            sample = replace(sample, tool_calls=tuple(map(_with_object, sample.tool_calls)))
        return piece._replace(sample=sample)

    def _as_asked(self, piece: Piece) -> Piece:
        """An episode may record more top logprobs than its agent wants."""
        tops, k = piece.sample.top_logprobs, self._request.top_logprobs
        if not (self._episode and tops):
            return piece
        tops = tuple(TopLogprobs(top.token_ids[:k], top.logprobs[:k]) for top in tops) if k else ()
        return piece._replace(sample=replace(piece.sample, top_logprobs=tops))


async def prompt_of(
    state: AppState, episode: Conversation | None, body: ModelRequest, request: ChatRequest
) -> tuple[int, ...]:
    """As the chat template writes it, with the tokens of its images."""
    if episode is None:
        await state.adapter_for(body.model, may_come=False)
    chat = await asyncio.to_thread(request.chat, state)
    prompt = await _encode(state, chat)
    if not chat.images:
        return prompt
    # Only the backend reads images, and only on its way to a first token.
    probe = GenerateRequest(
        prompt_token_ids=prompt,
        images=chat.images,
        sampling=SamplingParams(max_tokens=1),
        return_prompt_token_ids=True,
    )
    async with aclosing(state.backend.generate(probe)) as samples:
        return tuple([token async for sample in samples for token in sample.prompt_token_ids])


@dataclass(frozen=True)
class _Unrecorded:
    request: GenerateRequest

    def record(self, sample: Sample, message: Json) -> None:
        pass


async def _encode(state: AppState, chat: Chat) -> tuple[int, ...]:
    codec = state.backend.codec
    return await asyncio.to_thread(codec.encode_chat, chat.messages, **chat.template_options)


def _message(sample: Sample) -> Json:
    return {
        "role": "assistant",
        "content": sample.content,
        "reasoning_content": sample.reasoning,
        "tool_calls": [call_json(call) for call in sample.tool_calls],
    }


def _with_object(call: ToolCall) -> ToolCall:
    with contextlib.suppress(ValueError, RecursionError):
        if strict_json(json.loads(call.arguments)).startswith("{"):
            return call
    return replace(call, arguments=strict_json({"arguments": call.arguments}))
