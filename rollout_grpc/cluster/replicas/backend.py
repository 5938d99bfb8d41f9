"""A backend whose engines are replicas in other processes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from rollout_grpc.cluster.replicas.buckets import PutBucket
from rollout_grpc.cluster.replicas.fleet import Fleet
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.cluster.replicas.requests import WEIGHTS_LOST, Requests
from rollout_grpc.cluster.replicas.summary import summarise
from rollout_grpc.cluster.replicas.weights import FleetWeights
from rollout_grpc.core.control import SleepLevel, check_lease
from rollout_grpc.core.errors import PreconditionError, RolloutError
from rollout_grpc.core.files import FilePiece
from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.engine.queueing import QueueLimit
from rollout_grpc.tokenization.tokenizer import TextCodec

# A replica that takes longer is shown with its earlier figures.
_INFO_SECONDS = 1.0


class ReplicatedBackend:
    """Implements `Backend`, over an open fleet. `release` frees its processes, and blocks."""

    def __init__(
        self,
        fleet: Fleet,
        options: EngineOptions,
        codec: TextCodec,
        put: PutBucket,
        release: Callable[[], None],
    ) -> None:
        self.codec = codec
        self.weights = FleetWeights(fleet, put)
        self._fleet, self._desired, self._release = fleet, fleet.desired, release
        self._model = options.model
        self._latest = fleet.ready[0].info
        codec.max_model_len = self._latest.max_model_len
        self._requests = Requests(fleet)
        self._queue = QueueLimit(options.max_queued_sequences)

    async def info(self) -> ServerInfo:
        if readings := [link.refresh() for link in self._fleet.ready]:
            answered, _ = await asyncio.wait(readings, timeout=_INFO_SECONDS)
            self._latest = next((r.result() for r in answered if not r.exception()), self._latest)
        info = summarise(
            self._latest, self._desired, self._fleet.members, self._requests.unassigned
        )
        return replace(info, model=self._model, updates=self.weights.totals)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        with self._queue.holding(request):
            async with aclosing(self._requests.generate(request)) as pieces:
                async for piece in pieces:
                    yield piece

    async def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        with self._queue.holding(request):
            async with aclosing(self._requests.score(request)) as pieces:
                async for piece in pieces:
                    yield piece

    async def pause(self, lease_seconds: float) -> None:
        check_lease(lease_seconds)
        self._desired.paused_until = time.monotonic() + lease_seconds
        await self._fleet.call_all(Operations.pause, lease_seconds)

    async def resume(self) -> None:
        self._desired.paused_until = 0.0
        await self._fleet.call_all(Operations.resume)

    async def abort(self, request_id: str | None) -> int:
        return await self._requests.abort(request_id)

    async def sleep(self, level: SleepLevel) -> None:
        if level is SleepLevel.WEIGHTS:
            await self.weights.drop()
        else:
            await self._fleet.sleep(level)

    async def wake(self) -> None:
        async with self._fleet.changing:
            if self._desired.lost:
                raise PreconditionError(WEIGHTS_LOST)
            if self._desired.sleep_level is SleepLevel.WEIGHTS:
                raise PreconditionError(
                    "The replicas freed their weights when they went to sleep. "
                    "Send a whole update, which wakes them."
                )
            self._desired.sleep_level = SleepLevel.AWAKE
            await self._fleet.call_all(Operations.wake)

    async def export_weights(self, adapter: str) -> AsyncGenerator[FilePiece, None]:
        await self._fleet.wait_for_replica()
        link = min(self._fleet.ready, key=lambda other: other.load)
        async with aclosing(link.stream(Operations.export_weights, adapter)) as pieces:
            async for piece in pieces:
                yield piece

    async def unload_adapter(self, name: str) -> None:
        await self._fleet.wait_for_replica()
        async with self._fleet.changing:
            self._desired.adapters.pop(name, None)
            await self._fleet.call_all(Operations.unload_adapter, name)

    async def reset_prefix_cache(self) -> None:
        self._fleet.routing.forget()
        await self._fleet.call_all(Operations.reset_prefix_cache)

    async def failure(self) -> RolloutError:
        return await asyncio.shield(self._fleet.failure)

    async def close(self) -> None:
        await self._fleet.close()
        await self.weights.close()
        await asyncio.to_thread(self._release)
