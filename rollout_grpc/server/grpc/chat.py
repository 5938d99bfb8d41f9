"""A chat whose reply is constrained or parsed. Both need its prompt, so it is rendered here."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from rollout_grpc.backend import Backend
from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.tokenization.messages import tools_of
from rollout_grpc.tokenization.replies import Replies
from rollout_grpc.tokenization.reply_grammar import reply_grammar

# Parsing fewer tokens than this costs less than a hop to another thread.
_INLINE_TOKENS = 64


def generate(backend: Backend, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
    uses_tools = request.tools or request.tool_choice != "auto"
    if request.messages and (uses_tools or request.parse_reply or request.sampling.has_format):
        return _chat(backend, request)
    return backend.generate(request)


async def _chat(backend: Backend, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
    rendered, replies = await asyncio.to_thread(_prepare, backend, request)
    begun: set[int] = set()
    async with aclosing(backend.generate(rendered)) as pieces:
        async for piece in pieces:
            if not (request.parse_reply or request.tools):
                yield piece
            elif piece.index in begun and len(piece.token_ids) <= _INLINE_TOKENS:
                yield replies.parsed(piece)
            else:
                begun.add(piece.index)
                yield await asyncio.to_thread(replies.parsed, piece)


def _prepare(backend: Backend, request: GenerateRequest) -> tuple[GenerateRequest, Replies]:
    codec, params = backend.codec, request.sampling
    options: dict[str, Any] = {
        "tools": tools_of(request),
        "tool_choice": request.tool_choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "continues": request.continue_final_message,
    }
    codec.check_fits("messages", request.characters, codec.max_model_len)
    prompt = codec.encode(request)
    replies = Replies(codec, prompt, params, finds_reasoning=True, **options)
    grammar = reply_grammar(codec, prompt, params, **options)
    return request.with_prompt_ids(prompt, grammar), replies
