"""A backend whose engine runs on a thread of this process."""

import asyncio
import contextlib
import logging
import secrets
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Self

import torch

from rollout_grpc.core.control import SleepLevel, check_lease
from rollout_grpc.core.errors import RolloutError, ServerError
from rollout_grpc.core.files import FilePiece
from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.core.sizes import BYTES_PER_TOKEN, RequestSize
from rollout_grpc.engine.build import EngineParts, build_engine
from rollout_grpc.engine.changes import WeightsState
from rollout_grpc.engine.jobs import Job, SampleJob
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.engine.output_queue import OutputQueue, Pacer
from rollout_grpc.engine.outputs import SampleOutput, ScoreOutput
from rollout_grpc.engine.queueing import QueueLimit
from rollout_grpc.updates.checkpoint_files import checkpoint_files
from rollout_grpc.updates.manager import WeightUpdates

Progress = Callable[[str], None]

_log = logging.getLogger(__name__)
# Below this many tokens, making a request's jobs costs less than a hop to another thread.
_INLINE_TOKENS = 8192
# And below this many, so does detokenising a piece.
_INLINE_TEXT_TOKENS = 1024


class LocalBackend:
    """Implements `Backend`."""

    def __init__(
        self,
        options: EngineOptions,
        parts: EngineParts,
        thread: threading.Thread,
        broken: Future[RolloutError],
    ) -> None:
        self._options, self._parts, self._thread, self._broken = options, parts, thread, broken
        self._engine, self._admission = parts.engine, parts.admission
        self._queue = QueueLimit(options.max_queued_sequences)
        self._pacer = Pacer()
        self._arriving: dict[OutputQueue, GenerateRequest] = {}
        """Calls whose jobs are still being made. An abort takes its calls out."""
        self._instance_id = secrets.token_hex(8)
        self.description = parts.description
        self.codec = parts.admission.codec
        self.weights = WeightUpdates(parts.store, parts.engine, in_place=options.in_place_updates)

    @classmethod
    def start(
        cls,
        options: EngineOptions,
        progress: Progress,
        build: Callable[[EngineOptions, Progress], EngineParts] = build_engine,
    ) -> Self:
        """Blocks until the model is loaded. Raises `StartupError` if it cannot be served."""
        loaded: Future[EngineParts] = Future()
        broken: Future[RolloutError] = Future()
        broken.set_running_or_notify_cancel()  # So that no waiter's cancellation reaches it.

        @torch.no_grad()
        def load_and_run() -> None:
            try:
                parts = build(options, progress)
            except BaseException as error:
                loaded.set_exception(error)
                return
            loaded.set_result(parts)
            try:
                parts.engine.run()
            except BaseException as error:
                _log.exception("The engine has failed.")
                broken.set_result(ServerError(f"The engine has failed: {error!r}"))

        thread = threading.Thread(target=load_and_run, name="engine", daemon=True)
        thread.start()
        return cls(options, loaded.result(), thread, broken)

    async def info(self) -> ServerInfo:
        engine, scheduler, parts = self._engine, self._engine.scheduler, self._parts
        return ServerInfo(
            model=self._options.model,
            dtype=parts.dtype,
            max_model_len=self._admission.max_model_len,
            vocab_size=self._admission.vocab_size,
            policy_version=engine.policy_version,
            running_sequences=len(scheduler.running),
            waiting_sequences=len(scheduler.waiting) + len(scheduler.parked),
            kv_cache_tokens=scheduler.cache.capacity,
            kv_cache_tokens_used=scheduler.cache.used,
            instance_id=self._instance_id,
            runner=parts.runner,
            runner_reason=parts.runner_reason,
            accepts_images=parts.accepts_images,
            paused=engine.paused,
            sleep_level=engine.sleep_level,
            needs_weights=engine.weights_state is not WeightsState.SERVED,
            adapters=engine.policies.adapters(),
            counters=engine.counters,
            updates=self.weights.totals,
        )

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        outputs = OutputQueue(self._pacer if request.stream else None)
        with self._queue.holding(request) as size:
            self._arriving[outputs] = request
            try:
                jobs = await self._sample_jobs(request, size, outputs)
            finally:
                aborted = self._arriving.pop(outputs, None) is None
            for job in jobs if aborted else ():
                job.abort()
            with self._running(() if aborted else jobs, outputs):
                unfinished = len(jobs)
                while unfinished:
                    output = await outputs.receive()
                    assert isinstance(output, SampleOutput)
                    unfinished -= output.finish_reason is not None
                    if len(output.token_ids) > _INLINE_TEXT_TOKENS:
                        yield await asyncio.to_thread(output.to_piece)
                    else:
                        yield output.to_piece()

    async def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        outputs = OutputQueue()
        with self._queue.holding(request):
            if request.images:
                job = await asyncio.to_thread(self._admission.score_job, request, outputs)
            else:
                job = self._admission.score_job(request, outputs)
            with self._running([job], outputs):
                unscored = len(request.token_ids) - request.start
                while unscored:
                    output = await outputs.receive()
                    assert isinstance(output, ScoreOutput)
                    unscored -= len(output.logprobs)
                    yield output.to_piece()

    async def export_weights(self, adapter: str) -> AsyncGenerator[FilePiece, None]:
        export = await self.weights.export(adapter, checkpoint=True)
        async for piece in checkpoint_files(export, self._parts.side_files, self._options.model):
            yield piece

    async def pause(self, lease_seconds: float) -> None:
        check_lease(lease_seconds)
        await asyncio.wrap_future(self._engine.pause(lease_seconds))

    async def resume(self) -> None:
        await asyncio.wrap_future(self._engine.pause(0))

    async def abort(self, request_id: str | None) -> int:
        early = [call for call, r in self._arriving.items() if request_id in (None, r.request_id)]
        samples = sum(len(r.resume) or r.n for r in map(self._arriving.pop, early))
        return samples + await asyncio.wrap_future(self._engine.abort(request_id))

    async def sleep(self, level: SleepLevel) -> None:
        if level is SleepLevel.WEIGHTS:
            await self.weights.drop()
        else:
            await asyncio.wrap_future(self._engine.sleep(SleepLevel.CACHE))

    async def wake(self) -> None:
        await asyncio.wrap_future(self._engine.wake())

    async def unload_adapter(self, name: str) -> None:
        await asyncio.wrap_future(self._engine.unload_adapter(name))

    async def reset_prefix_cache(self) -> None:
        await asyncio.wrap_future(self._engine.reset_prefix_cache())

    async def failure(self) -> RolloutError:
        return await asyncio.wrap_future(self._broken)

    async def close(self) -> None:
        self._engine.stop()
        await asyncio.to_thread(self._thread.join)
        await self.weights.close()
        await asyncio.to_thread(self._admission.grammars.close)

    async def _sample_jobs(
        self, request: GenerateRequest, size: RequestSize, outputs: OutputQueue
    ) -> list[SampleJob]:
        grammar = None
        if compiling := self._admission.grammars.submit(request):
            # Other calls may wait for it too, so it is not cancelled with this one.
            grammar = await asyncio.shield(asyncio.wrap_future(compiling))
        make_jobs = partial(self._admission.sample_jobs, request, outputs, grammar)
        is_small = size.prompt_tokens and size.nbytes <= _INLINE_TOKENS * BYTES_PER_TOKEN
        if request.characters or request.images or request.sampling.bad_words or not is_small:
            return await asyncio.to_thread(make_jobs)
        return make_jobs()

    @contextlib.contextmanager
    def _running(self, jobs: Sequence[Job], outputs: OutputQueue) -> Iterator[None]:
        outputs.on_change = partial(self._engine.review, jobs)
        try:
            self._engine.submit(jobs)
            yield
        finally:
            outputs.on_change = None  # Or the jobs would wait for the garbage collector.
            self._engine.cancel(jobs)
