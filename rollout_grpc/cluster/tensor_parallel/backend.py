"""A backend whose engine is rank 0 of a sharded model."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from rollout_grpc.cluster.tensor_parallel import joining
from rollout_grpc.cluster.tensor_parallel.adapters import AdapterCutter
from rollout_grpc.cluster.tensor_parallel.driver import Driver, OutOfStep
from rollout_grpc.cluster.tensor_parallel.group import Group
from rollout_grpc.cluster.tensor_parallel.local_model import served_model
from rollout_grpc.cluster.tensor_parallel.shards import ShardedMemory, share_held
from rollout_grpc.core.errors import RolloutError, ServerError, StartupError
from rollout_grpc.engine.build import EngineParts, Hooks, build_engine
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.local_backend import LocalBackend, Progress
from rollout_grpc.runners.interface import Runner
from rollout_grpc.weights.store import WeightStore

# How long rank 0 gets to notice by itself that the others are gone. NCCL may never do so.
_GRACE_SECONDS = 5.0


class ShardedBackend(LocalBackend):
    """It fails for good as soon as any rank does."""

    _group: Group

    @classmethod
    def lead(cls, group: Group, progress: Progress, memory_share: float) -> Self:
        """Blocks until every rank has loaded its shards."""
        started: futures.Future[Self] = futures.Future()

        def start() -> None:
            build = partial(_build, group, memory_share)
            try:
                started.set_result(cls.start(group.membership.options, progress, build))
            except BaseException as error:
                started.set_exception(error)

        threading.Thread(target=start, name="start", daemon=True).start()
        outcomes: list[futures.Future[Any]] = [started, group.broken]
        futures.wait(outcomes, return_when=futures.FIRST_COMPLETED)
        try:
            backend = started.result(_GRACE_SECONDS)
        except StartupError as error:
            group.end(str(error))
            # The flat runner was not the operator's choice.
            raise StartupError(
                str(error).replace("Leave --runner out", "Leave --tensor-parallel out")
            ) from error
        except (Exception, OutOfStep) as error:
            raise StartupError(group.end(f"The model cannot be sharded: {error!r}")) from error
        backend._group = group
        return backend

    async def failure(self) -> RolloutError:
        engine = asyncio.create_task(super().failure())
        ranks: asyncio.Future[Any] = asyncio.wrap_future(self._group.broken)
        try:
            await asyncio.wait((engine, ranks), return_when=asyncio.FIRST_COMPLETED)
            return ServerError(ranks.result()) if ranks.done() else engine.result()
        finally:
            engine.cancel()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(super().close(), _GRACE_SECONDS)
        self._group.end("The server is stopping.")


def _build(
    group: Group, memory_share: float, options: EngineOptions, progress: Callable[[str], None]
) -> EngineParts:
    size = group.membership.size
    model: PreTrainedModel
    served: PreTrainedModel

    def serve(loaded: PreTrainedModel) -> PreTrainedModel:
        nonlocal model, served
        model, served = loaded, served_model(loaded, options, group.membership, group.steps)
        return served

    def drive(runner: Runner) -> Runner:
        progress(f"Each rank holds about {share_held(model):.0%} of the weights")
        return Driver(runner, AdapterCutter(model, served, runner), group)

    progress(f"Starting {size} ranks")
    # They set out together, however long their imports took, so that joining can have a limit.
    for channel in group.steps:
        channel.receive()
    for channel in group.steps:
        channel.send("Go.")
    options = joining.join(group.membership)
    on_cpu = torch.distributed.get_backend() == joining.CPU_BACKEND
    hooks = Hooks(
        load_options=partial(joining.load_options, size),
        store=partial(WeightStore, memory=partial(ShardedMemory, group)),
        model=serve,
        runner=drive,
        memory_share=memory_share / (size if on_cpu else 1),
    )
    parts = build_engine(options, progress, hooks)
    if not parts.accepts_images:
        return parts
    refusal = "A model that is sharded by --tensor-parallel takes no images."
    progress(refusal)
    return replace(
        parts,
        admission=replace(parts.admission, images=None, image_refusal=refusal),
        accepts_images=False,
    )
