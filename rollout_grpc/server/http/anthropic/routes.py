"""The routes of the Messages API."""

import asyncio

from fastapi import Response

from rollout_grpc.server.http.anthropic.reply import MessageWriter
from rollout_grpc.server.http.anthropic.request import translate, translate_prompt
from rollout_grpc.server.http.anthropic.schemas import CountRequest, MessagesRequest
from rollout_grpc.server.http.chat.answer import Answer, prompt_of
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.state import Episode, State


async def messages(body: MessagesRequest, state: State, episode: Episode) -> Response:
    """Anthropic's Messages API."""
    answer = Answer(state, episode, body, await asyncio.to_thread(translate, body), "msg_")
    return await MessageWriter(answer, body, state.token_text).response(stream=body.stream)


async def count_tokens(body: CountRequest, state: State, episode: Episode) -> Json:
    request = await asyncio.to_thread(translate_prompt, body)
    return {"input_tokens": len(await prompt_of(state, episode, body, request))}
