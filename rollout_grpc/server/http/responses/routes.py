"""The routes of the Responses API."""

import asyncio

from fastapi import Response

from rollout_grpc.server.http.chat.answer import Answer, prompt_of
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.responses.reply import ResponseWriter
from rollout_grpc.server.http.responses.request import translate
from rollout_grpc.server.http.responses.schemas import ResponsesRequest
from rollout_grpc.server.http.state import Episode, State


async def respond(body: ResponsesRequest, state: State, episode: Episode) -> Response:
    """OpenAI's Responses API. Nothing is stored, so each request has the whole history."""
    answer = Answer(state, episode, body, await asyncio.to_thread(translate, body), "resp_")
    return await ResponseWriter(answer, body, state.token_text).response(stream=body.stream)


async def input_tokens(body: ResponsesRequest, state: State, episode: Episode) -> Json:
    prompt = await prompt_of(state, episode, body, await asyncio.to_thread(translate, body))
    return {"object": "response.input_tokens", "input_tokens": len(prompt)}
