"""Sampled pieces as choices, in one JSON reply or in server-sent events."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from fastapi import Response

from rollout_grpc.server.http import logprobs
from rollout_grpc.server.http.events import EventStream, encode, event
from rollout_grpc.server.http.generation import Generation, Piece, token_usage, whole
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.sampling import GroupSampling
from rollout_grpc.server.http.schemas import StreamOptions
from rollout_grpc.tokenization.token_text import TokenText, as_id

Shape = Callable[[Piece], Json]
"""Makes a choice, or the next part of one. It may run on any thread."""

# vLLM gives these as null when they were not asked for, and clients read them as attributes.
_NULLS = dict.fromkeys(("token_ids", "prompt_token_ids", "prompt_logprobs"))


class Choices:
    """Shapes the pieces of one request."""

    def __init__(
        self, token_text: TokenText, asked: GroupSampling, *, with_ids: bool, as_ids: bool
    ) -> None:
        self.token_text, self.name_of = token_text, as_id if as_ids else token_text.text
        self._asked, self._with_ids = asked, with_ids
        self._begun: set[int] = set()

    def common(self, piece: Piece) -> Json:
        sample, asked = piece.sample, self._asked
        choice: Json = {
            "index": piece.choice,
            "finish_reason": sample.finish_reason,
            "logprobs": None,
            "policy_versions": sample.policy_versions,
        }
        if self._with_ids:
            choice["token_ids"] = sample.token_ids
        if self._with_ids and sample.prompt_token_ids:
            choice["prompt_token_ids"] = sample.prompt_token_ids
        if asked.return_raw_logprobs:
            choice["raw_logprobs"] = sample.raw_logprobs
        if asked.return_entropy:
            choice["entropies"] = sample.entropies
        if asked.prompt_logprobs is not None and piece.choice not in self._begun:
            self._begun.add(piece.choice)
            choice["prompt_logprobs"] = logprobs.for_prompt(
                piece.prompt, piece.scores, asked.prompt_logprobs, self.name_of
            )
        return choice


async def json_response(
    generation: Generation,
    kind: str,
    pieces: AsyncGenerator[Piece, None],
    shape: Shape,
    *lifted: str,
) -> Response:
    """The `lifted` fields of a choice are the same for all, and go on the reply itself."""
    choices = await whole(pieces)

    def write() -> bytes:
        # One at a time, since the encoder holds the interpreter's lock until it is done.
        head, encoded = generation.head(kind) | {"usage": generation.usage()}, []
        for piece in choices:
            choice = _NULLS | shape(piece)
            head |= _lift(choice, lifted)
            encoded.append(encode(choice))
        return b'%s,"choices":[%s]}' % (encode(head)[:-1], b",".join(encoded))

    return Response(await asyncio.to_thread(write), media_type="application/json")


def event_stream(
    generation: Generation,
    kind: str,
    pieces: AsyncGenerator[Piece, None],
    shape: Shape,
    options: StreamOptions,
    *lifted: str,
) -> Response:
    def write(head: Json, piece: Piece) -> bytes:
        choice = shape(piece)
        return event(head | _lift(choice, lifted) | {"choices": [choice]})

    async def events() -> AsyncGenerator[bytes, None]:
        prompt_tokens: dict[int, int] = {}
        completion_tokens: Counter[int] = Counter()
        async with aclosing(pieces):
            async for piece in pieces:
                head, choice, sample = generation.head(kind), piece.choice, piece.sample
                begun = choice in prompt_tokens
                prompt_tokens.setdefault(choice, len(sample.prompt_token_ids or piece.prompt))
                completion_tokens[choice] += len(sample.token_ids)
                if options.continuous_usage_stats:
                    head["usage"] = token_usage(prompt_tokens[choice], completion_tokens[choice])
                yield await piece.apply(partial(write, head), slow=not begun)
        if options.include_usage:
            yield event(generation.head(kind) | {"choices": [], "usage": generation.usage()})
        yield b"data: [DONE]\n\n"

    return EventStream(events())


def _lift(choice: Json, names: tuple[str, ...]) -> Json:
    return {name: choice.pop(name) for name in names if name in choice}
