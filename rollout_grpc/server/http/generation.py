"""One HTTP request as calls to the backend, and their results as one stream."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import asdict, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from rollout_grpc.core.checks import check_token_ids
from rollout_grpc.core.errors import InvalidRequestError, OverloadedError
from rollout_grpc.core.generation import FinishReason, GenerateRequest, Sample
from rollout_grpc.core.limits import MAX_SAMPLES
from rollout_grpc.core.scoring import ScoredPosition, ScoreRequest
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.sampling import GroupSampling
from rollout_grpc.server.http.schemas import ModelRequest
from rollout_grpc.server.http.state import AppState

R = TypeVar("R")
T = TypeVar("T")

MAX_HELD_LOGPROBS = 1 << 22
"""In one reply that is not streamed. Each costs some 300 bytes until it is sent."""
_CANDIDATES_PER_LOGPROB = 8
# Working on fewer logprobs than this costs less than a hop to another thread.
_INLINE_SIZE = 64
_SEQUENCES = [name for name, value in asdict(Sample()).items() if value == ()]
_TEXTS = "text", "content", "reasoning"


class Piece(NamedTuple):
    """Part of the reply's `choice`. `scores` are the prompt's, if they were asked for."""

    choice: int
    sample: Sample
    prompt: tuple[int, ...]
    scores: Sequence[ScoredPosition]

    @property
    def size(self) -> int:
        """About how many logprobs it stands for, the prompt's aside."""
        sample = self.sample
        tops = sum(len(top.token_ids) for top in sample.top_logprobs)
        candidates = sum(map(len, sample.sampling_masks)) + len(sample.prompt_token_ids)
        return len(sample.token_ids) + tops + candidates // _CANDIDATES_PER_LOGPROB

    async def apply(self, work: Callable[["Piece"], T], *, slow: bool = False) -> T:
        """Off the event loop if the piece is large, or the work is `slow` for another reason."""
        if slow or self.size > _INLINE_SIZE:
            return await asyncio.to_thread(work, self)
        return work(self)


class Generation:
    """Samples `n` choices for each prompt, and keeps the totals that end the reply."""

    def __init__(self, state: AppState, body: ModelRequest, id_prefix: str) -> None:
        self._state, self._body = state, body
        self.id = body.request_id or id_prefix + secrets.token_hex(12)
        self.model = body.model or state.names[0]
        self.created = int(time.time())
        self.reasoning_tokens = 0
        self._prompt_tokens: dict[int, int] = {}
        self._cached_tokens: dict[int, int] = {}
        self._completion_tokens = 0
        self._versions: set[int] = set()
        self._score_versions: set[int] = set()
        self._submitter = _Submitter()

    def head(self, kind: str) -> Json:
        """The fields that every reply and every chunk has."""
        fields = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return fields | self.versions()

    def versions(self) -> Json:
        version = min(self._versions or self._score_versions, default=None)
        fields = {"policy_version": version, "weight_version": version}
        if self._score_versions:
            fields["prompt_policy_version"] = min(self._score_versions)
        return fields

    def usage(self) -> Json:
        cached = {"cached_tokens": sum(self._cached_tokens.values())}
        counts = token_usage(sum(self._prompt_tokens.values()), self._completion_tokens)
        return counts | {"prompt_tokens_details": cached}

    async def pieces(
        self,
        prompts: Sequence[tuple[int, ...]],
        sampling: GroupSampling,
        *,
        score_k: int | None,
        **fields: Any,
    ) -> AsyncGenerator[Piece, None]:
        """`fields` are those of a `GenerateRequest`. With a `score_k`, `max_tokens` may be 0."""
        body, only_scores = self._body, sampling.max_tokens == 0 and score_k is not None
        adapter = await self._state.adapter_for(body.model, may_come=body.min_policy_version > 0)
        params = sampling.params(1 if only_scores else sampling.max_tokens)
        requests = [
            GenerateRequest(
                prompt_token_ids=prompt,
                sampling=params,
                n=sampling.n,
                adapter=adapter,
                min_policy_version=body.min_policy_version,
                request_id=self.id,
                return_raw_logprobs=sampling.return_raw_logprobs,
                return_entropy=sampling.return_entropy,
                **fields,
            )
            for prompt in prompts
        ]
        try:
            async with aclosing(self.run(requests, score_k, only_scores=only_scores)) as pieces:
                async for piece in pieces:
                    yield piece
        except InvalidRequestError as error:
            if error.field in ("json_schema", "regex", "choices"):
                error.field = sampling.format_option
            raise

    async def run(
        self, requests: Sequence[GenerateRequest], score_k: int | None, *, only_scores: bool
    ) -> AsyncGenerator[Piece, None]:
        """The requests differ only in their prompts."""
        n = requests[0].n
        async with self._state.entrance:
            pass
        if score_k is not None:
            _check_held(n * sum(len(each.prompt_token_ids) for each in requests) * (score_k + 1))
        streams = [self._run(*numbered, score_k, only_scores) for numbered in enumerate(requests)]
        async with aclosing(streams[0] if len(streams) == 1 else _merged(streams)) as merged:
            async for piece in merged:
                self._count(piece.choice // n, piece.sample)
                yield piece

    async def _run(
        self, number: int, request: GenerateRequest, score_k: int | None, only_scores: bool
    ) -> AsyncGenerator[Piece, None]:
        prompt, first = request.prompt_token_ids, number * request.n
        scores = () if score_k is None else await self._score(request, score_k)
        if only_scores:
            # The engine has not seen a prompt of one token, which has nothing to score.
            check_token_ids("prompt", prompt, self._state.info.vocab_size)
            empty = Sample(
                finish_reason=FinishReason.LENGTH,
                prompt_tokens=len(prompt),
                prompt_token_ids=prompt if request.return_prompt_token_ids else (),
            )
            for index in range(request.n):
                yield Piece(first + index, empty, prompt, scores)
            return
        async with aclosing(self._submitter.take(self._state.backend.generate, request)) as samples:
            async for sample in samples:
                yield Piece(first + sample.index, sample, prompt, scores)

    async def _score(self, request: GenerateRequest, k: int) -> list[ScoredPosition]:
        positions: list[ScoredPosition] = []
        if len(request.prompt_token_ids) == 1:
            return positions
        scoring = ScoreRequest(
            token_ids=request.prompt_token_ids,
            k=k,
            temperature=request.sampling.temperature or 1.0,
            min_policy_version=request.min_policy_version,
            adapter=request.adapter,
            request_id=request.request_id,
        )
        async with aclosing(self._submitter.take(self._state.backend.score, scoring)) as parts:
            async for part in parts:
                positions += part.positions
                self._score_versions.add(part.policy_version)
        return positions

    def _count(self, prompt: int, sample: Sample) -> None:
        self._completion_tokens += len(sample.token_ids)
        self._versions.update(sample.policy_versions)
        if sample.finish_reason:
            self._prompt_tokens[prompt] = sample.prompt_tokens
            cached = sample.cached_prompt_tokens
            self._cached_tokens[prompt] = min(self._cached_tokens.get(prompt, cached), cached)


class _Submitter:
    """A request's first call decides whether it is taken. The others then wait for room.

    Otherwise many prompts could fill the queue by themselves, and be refused at every try.
    """

    def __init__(self) -> None:
        self._begun = False
        self._ended = asyncio.Semaphore(0)

    async def take(
        self, call: Callable[[R], AsyncGenerator[T, None]], request: R
    ) -> AsyncGenerator[T, None]:
        may_wait, self._begun = self._begun, True
        while True:
            try:
                async with aclosing(call(request)) as results:
                    async for result in results:
                        may_wait = False
                        yield result
            except OverloadedError as full:
                if not may_wait:
                    raise
                seconds = full.retry_after or 1
            else:
                self._ended.release()
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._ended.acquire()


def token_usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def check_choices(prompts: int, n: int) -> None:
    if prompts * max(n, 1) > MAX_SAMPLES:
        raise InvalidRequestError(
            f"The request asks for {prompts:,} prompts with n={n}, but one request takes at most "
            f"{MAX_SAMPLES:,} choices. Make several."
        )


async def whole(pieces: AsyncGenerator[Piece, None]) -> list[Piece]:
    """One piece for each choice, in their order."""
    parts: dict[int, list[Piece]] = {}
    size = 0
    async with aclosing(pieces):
        async for piece in pieces:
            size += piece.size
            _check_held(size)
            parts.setdefault(piece.choice, []).append(piece)
    return [joined(parts[choice]) for choice in sorted(parts)]


def _check_held(logprobs: int) -> None:
    if logprobs > MAX_HELD_LOGPROBS:
        raise InvalidRequestError(
            f"The reply would hold at least {logprobs:,} logprobs, but the limit is "
            f"{MAX_HELD_LOGPROBS:,}. Ask for less in one request, or use gRPC."
        )


def joined(parts: list[Piece]) -> Piece:
    samples = [part.sample for part in parts]
    fields: dict[str, Any] = {
        name: tuple(chain.from_iterable(getattr(sample, name) for sample in samples))
        for name in _SEQUENCES
    }
    fields |= {name: "".join(getattr(s, name) or "" for s in samples) for name in _TEXTS}
    return parts[0]._replace(sample=replace(samples[-1], **fields))


async def _merged(streams: list[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Reads no further ahead than one item of each stream, so that back pressure holds."""
    results: asyncio.Queue[tuple[T] | Exception | None] = asyncio.Queue(1)

    async def pump(stream: AsyncGenerator[T, None]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await results.put((item,))
        except Exception as error:
            await results.put(error)
        else:
            await results.put(None)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in pumps:
            while result := await results.get():
                if isinstance(result, Exception):
                    raise result
                yield result[0]
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
