"""Completions of text and of token ids."""

import asyncio
from typing import Any

from fastapi import Response

from rollout_grpc.core.generation import GenerateRequest
from rollout_grpc.core.limits import MAX_TEXT_CHARACTERS, check_limit
from rollout_grpc.server.http import logprobs
from rollout_grpc.server.http.choices import Choices, event_stream, json_response
from rollout_grpc.server.http.generation import Generation, Piece, check_choices
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.openai.schemas import CompletionRequest
from rollout_grpc.server.http.schemas import unsupported
from rollout_grpc.server.http.state import AppState, State


async def complete(body: CompletionRequest, state: State) -> Response:
    """OpenAI's completions, with vLLM's extensions."""
    if body.best_of not in (None, body.n):
        raise unsupported("best_of")
    batched = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    given: list[Any] = list(body.prompt) if batched else [body.prompt]
    check_choices(len(given), body.n)
    if isinstance(given[0], str):
        characters = sum(map(len, given))
        check_limit("prompt", characters, MAX_TEXT_CHARACTERS, "characters", "Send less.")
        prompts = await asyncio.to_thread(lambda: [_encode(state, body, text) for text in given])
    else:
        prompts = [tuple(prompt) for prompt in given]

    wanted = [body.prompt_logprobs, body.logprobs if body.echo else None]
    generation = Generation(state, body, "cmpl-")
    pieces = generation.pieces(
        prompts,
        body,
        score_k=max((k for k in wanted if k is not None), default=None),
        top_logprobs=body.logprobs or 0,
        return_prompt_token_ids=body.return_token_ids,
        stream=body.stream,
    )
    shape = _TextChoices(state, body, given).shape
    if body.stream:
        return event_stream(generation, "text_completion", pieces, shape, body.stream_options)
    return await json_response(generation, "text_completion", pieces, shape)


def _encode(state: AppState, body: CompletionRequest, text: str) -> tuple[int, ...]:
    state.check_fits("prompt", len(text))
    codec, request = state.backend.codec, GenerateRequest(prompt=text)
    if body.add_special_tokens or codec.tokenizer is None:
        return codec.encode(request)
    return codec.tokenize(text, "prompt", add_special_tokens=False)


class _TextChoices(Choices):
    def __init__(self, state: AppState, body: CompletionRequest, prompts: list[Any]) -> None:
        super().__init__(
            state.token_text,
            body,
            with_ids=body.return_token_ids,
            as_ids=body.return_tokens_as_token_ids,
        )
        self._body, self._prompts = body, prompts
        self._offsets: dict[int, int] = {}

    def shape(self, piece: Piece) -> Json:
        body, choice = self._body, self.common(piece)
        echoes = body.echo and piece.choice not in self._offsets
        choice["text"] = (self._prompt_text(piece) if echoes else "") + piece.sample.text
        offset = self._offsets.setdefault(piece.choice, 0)
        if body.logprobs is not None:
            echoed = logprobs.scored(piece.prompt, piece.scores, body.logprobs) if echoes else ()
            choice["logprobs"], self._offsets[piece.choice] = logprobs.for_completion(
                [*echoed, *logprobs.sampled(piece.sample)],
                self.name_of,
                self.token_text,
                offset,
                piece.prompt[0] if echoes else None,
            )
        return choice

    def _prompt_text(self, piece: Piece) -> str:
        given = self._prompts[piece.choice // self._body.n]
        if isinstance(given, str):
            return given
        return b"".join(map(self.token_text.raw, given)).decode(errors="replace")
