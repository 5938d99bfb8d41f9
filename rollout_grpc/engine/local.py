"""A backend whose engine runs on a thread of this process."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Self

import torch

from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.engine.assembly import Assembly, assemble
from rollout_grpc.engine.jobs import Job, Result
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.engine.updates import Weights, WeightUpdates

# Below this many tokens, making a request's jobs costs less than a hop to another thread.
_INLINE_TOKENS = 8192


class _Mailbox:
    """Carries one call's results from the engine's thread to the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[Result] = asyncio.Queue()

    def deliver(self, result: Result) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and the caller with it.
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)

    async def receive(self) -> Sample | Scores:
        result = await self._results.get()
        if isinstance(result, RolloutError):
            raise result
        return result


class LocalBackend:
    """Implements `Backend`."""

    def __init__(self, model_name: str, parts: Assembly, thread: threading.Thread) -> None:
        self._model_name, self._dtype, self._thread = model_name, parts.dtype, thread
        self._engine = engine = parts.engine
        self._admission = parts.admission
        self.description = parts.description
        self.weights: Weights = WeightUpdates(
            parts.store, engine.commit, lambda: engine.policy_version
        )

    @classmethod
    def start(cls, options: EngineOptions, progress: Callable[[str], None]) -> Self:
        """Blocks until the model is loaded. Raises `StartupError` if it cannot be served."""
        loaded: Future[Assembly] = Future()

        @torch.no_grad()
        def load_and_run() -> None:
            try:
                parts = assemble(options, progress)
            except BaseException as error:
                loaded.set_exception(error)
                return
            loaded.set_result(parts)
            parts.engine.run()

        thread = threading.Thread(target=load_and_run, name="engine", daemon=True)
        thread.start()
        return cls(options.model, loaded.result(), thread)

    async def info(self) -> ServerInfo:
        scheduler = self._engine.scheduler
        return ServerInfo(
            model=self._model_name,
            dtype=self._dtype,
            max_model_len=self._admission.max_model_len,
            vocab_size=self._admission.vocab_size,
            policy_version=self._engine.policy_version,
            running_sequences=len(scheduler.running),
            waiting_sequences=len(scheduler.waiting),
            kv_cache_tokens=scheduler.pool.capacity,
            kv_cache_tokens_used=scheduler.pool.used,
        )

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        mailbox = _Mailbox()
        if 0 < len(request.prompt_token_ids) * request.n <= _INLINE_TOKENS:
            jobs = self._admission.sample_jobs(request, mailbox.deliver)
        else:
            jobs = await asyncio.to_thread(self._admission.sample_jobs, request, mailbox.deliver)
        with self._running(jobs):
            unfinished = len(jobs)
            while unfinished:
                piece = await mailbox.receive()
                assert isinstance(piece, Sample)
                unfinished -= piece.finish_reason is not None
                yield piece

    async def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        mailbox = _Mailbox()
        with self._running([self._admission.score_job(request, mailbox.deliver)]):
            unscored = len(request.token_ids) - request.start
            while unscored:
                piece = await mailbox.receive()
                assert isinstance(piece, Scores)
                unscored -= len(piece.positions)
                yield piece

    async def close(self) -> None:
        self._engine.stop()
        await asyncio.to_thread(self._thread.join)
        await self.weights.close()

    @contextlib.contextmanager
    def _running(self, jobs: Sequence[Job]) -> Iterator[None]:
        self._engine.submit(jobs)
        try:
            yield
        finally:
            self._engine.cancel(jobs)
