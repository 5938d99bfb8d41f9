"""Completions of text and of token ids."""

import asyncio
from typing import Any

from fastapi import Response

from rollout_grpc.core.generation import GenerateRequest
from rollout_grpc.core.limits import MAX_TEXT_CHARACTERS, check_limit
from rollout_grpc.server.http import logprobs, replies
from rollout_grpc.server.http.bodies import CompletionBody, TokensBody, unsupported
from rollout_grpc.server.http.calls import Call, Piece, check_choices
from rollout_grpc.server.http.choices import Choices
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.served import Provided, Served
from rollout_grpc.server.http.spelling import as_id


async def complete(body: CompletionBody, served: Provided) -> Response:
    """OpenAI's completions, with vLLM's extensions."""
    if body.best_of not in (None, body.n):
        raise unsupported("best_of")
    batched = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    given: list[Any] = list(body.prompt) if batched else [body.prompt]
    check_choices(len(given), body.n)
    if isinstance(given[0], str):
        characters = sum(map(len, given))
        check_limit("prompt", characters, MAX_TEXT_CHARACTERS, "characters", "Send less.")
        prompts = await asyncio.to_thread(lambda: [_encode(served, body, text) for text in given])
    else:
        prompts = [tuple(prompt) for prompt in given]

    wanted = [body.prompt_logprobs, body.logprobs if body.echo else None]
    call = Call(served, body, body, "cmpl")
    pieces = call.pieces(
        prompts,
        max_tokens=body.max_tokens,
        score_k=max((k for k in wanted if k is not None), default=None),
        top_logprobs=body.logprobs or 0,
        return_prompt_token_ids=body.return_token_ids,
        stream=body.stream,
    )
    shape = _TextChoices(served, body, given).shape
    if body.stream:
        return replies.as_events(call, "text_completion", pieces, shape, body.stream_options)
    return await replies.at_once(call, "text_completion", pieces, shape)


async def generate_from_tokens(body: TokensBody, served: Provided) -> Response:
    """vLLM's route for token ids, which also gives the set that each token was drawn from."""
    params = body.sampling_params
    call = Call(served, body, params, "gen")
    pieces = call.pieces(
        [tuple(body.token_ids)],
        max_tokens=params.max_tokens,
        score_k=params.prompt_logprobs,
        top_logprobs=params.logprobs or 0,
        return_sampling_mask=True,
    )
    choices = Choices(served.speller, params.prompt_logprobs, with_ids=True, as_ids=True)

    def shape(piece: Piece) -> Json:
        choice = choices.common(piece) | {"sampling_mask": piece.sample.sampling_masks}
        if params.logprobs is not None:
            choice["logprobs"] = logprobs.for_token_route(piece.sample, as_id)
        return choice | {"request_id": call.id}

    return await replies.at_once(call, "generation", pieces, shape, "request_id", "prompt_logprobs")


def _encode(served: Served, body: CompletionBody, text: str) -> tuple[int, ...]:
    served.check_fits("prompt", len(text))
    codec, request = served.backend.codec, GenerateRequest(prompt=text)
    if body.add_special_tokens or codec.tokenizer is None:
        return codec.encode(request)
    return codec.tokenize(text, "prompt", add_special_tokens=False)


class _TextChoices(Choices):
    def __init__(self, served: Served, body: CompletionBody, prompts: list[Any]) -> None:
        super().__init__(
            served.speller,
            body.prompt_logprobs,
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
                self.spell,
                self.speller,
                offset,
                piece.prompt[0] if echoes else None,
            )
        return choice

    def _prompt_text(self, piece: Piece) -> str:
        given = self._prompts[piece.choice // self._body.n]
        if isinstance(given, str):
            return given
        return b"".join(map(self.speller.raw, given)).decode(errors="replace")
