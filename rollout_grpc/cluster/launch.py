"""Starts a backend that takes more than one process."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rollout_grpc.cluster.options import ScaleOptions
from rollout_grpc.cluster.replicas import on_ray
from rollout_grpc.cluster.replicas.fleet import Fleet
from rollout_grpc.cluster.tensor_parallel.group import Group
from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.machine import usable_cores
from rollout_grpc.engine.options import EngineOptions

if TYPE_CHECKING:  # They import torch, which waits until the other processes are on their way.
    from rollout_grpc.backend import Backend
    from rollout_grpc.local_backend import LocalBackend

Progress = Callable[[str], None]
T = TypeVar("T")


def launch(
    options: EngineOptions, scale: ScaleOptions, progress: Progress, loop: asyncio.AbstractEventLoop
) -> Backend:
    """Blocks until it serves. Call it off `loop`, which is where the backend will be used."""
    processes = (scale.replicas or 1) * scale.tensor_parallel
    if options.threads is None:
        given = scale.cpus_per_replica
        threads = given // scale.tensor_parallel if given else usable_cores() // processes
        options = replace(options, threads=max(1, threads))
    if scale.replicas is not None:
        return launch_replicas(load_engine, options, scale, progress, loop)
    backend = load_engine(options, ranks=scale.tensor_parallel, progress=progress)
    progress(backend.description)
    return backend


def load_engine(
    options: EngineOptions,
    *,
    ranks: int,
    memory_share: float = 1.0,
    progress: Progress = lambda _: None,
) -> LocalBackend:
    """One engine in this process, with the further processes that its shards need."""
    group = Group(options, ranks) if ranks > 1 else None
    gc.disable()  # Collecting while torch is imported adds a third to that time.
    from rollout_grpc.engine.build import Hooks, build_engine
    from rollout_grpc.local_backend import LocalBackend

    gc.freeze()
    gc.enable()
    if group:
        from rollout_grpc.cluster.tensor_parallel.backend import ShardedBackend

        return ShardedBackend.lead(group, progress, memory_share)
    build = partial(build_engine, hooks=Hooks(memory_share=memory_share))
    return LocalBackend.start(options, progress, build)


def launch_replicas(
    load_replica: Callable[..., Any],
    options: EngineOptions,
    scale: ScaleOptions,
    progress: Progress,
    loop: asyncio.AbstractEventLoop,
) -> Backend:
    """Each replica calls `load_replica`, which is like `load_engine`."""
    assert scale.replicas is not None
    assert options.threads is not None
    on_ray.check_installed()
    cpus = scale.cpus_per_replica or options.threads * scale.tensor_parallel
    # A replica has a working folder of its own.
    folder = os.path.abspath(os.path.expanduser(options.model))
    remote_options = replace(options, model=folder) if os.path.isdir(folder) else options

    with contextlib.ExitStack() as cleanup:
        progress(f"Joining Ray at {scale.ray_address}" if scale.ray_address else "Starting Ray")
        deadline = time.monotonic() + (scale.ray_wait_seconds or 0)
        if scale.ray_wait_seconds and scale.ray_address not in (None, "auto"):
            _retry(partial(on_ray.check_reachable, str(scale.ray_address)), deadline, progress)
        cleanup.enter_context(on_ray.connection(scale.ray_address, cpus * scale.replicas))
        choose = partial(on_ray.Placement.choose, options, scale, cpus)
        placement = _retry(choose, deadline, progress)
        progress(
            f"Starting {scale.replicas} replicas, each with {cpus} CPUs and {placement.gpus:g} GPUs"
        )
        if shortage := placement.shortage(scale.replicas):
            progress(f"Waiting for room, since other jobs leave only {shortage} on the cluster")
        load = partial(
            load_replica, ranks=scale.tensor_parallel, memory_share=placement.memory_share
        )
        actors = [on_ray.RayActor(load, placement) for _ in range(scale.replicas)]

        async def open_fleet() -> Fleet:
            fleet = Fleet(actors, remote_options)
            # Each has chosen its own kernels, and has sized its cache by its own machine.
            descriptions = Counter(handshake.description for handshake in await fleet.open())
            for description, count in descriptions.items():
                progress(f"{count} of {scale.replicas} replicas: {description}")
            return fleet

        opening = asyncio.run_coroutine_threadsafe(open_fleet(), loop)
        cleanup.callback(opening.cancel)
        from rollout_grpc.cluster.replicas.backend import ReplicatedBackend
        from rollout_grpc.engine.build import load_codec

        codec = load_codec(options)
        fleet = opening.result()
        return ReplicatedBackend(fleet, options, codec, on_ray.put_bucket, cleanup.pop_all().close)


def _retry(attempt: Callable[[], T], deadline: float, progress: Progress) -> T:
    said = ""
    while True:
        try:
            return attempt()
        except StartupError as error:
            if time.monotonic() >= deadline:
                raise
            if (reason := str(error).partition(". ")[0]) != said:
                progress(f"Waiting for the cluster. {reason}.")
                said = reason
        time.sleep(1)
