"""Ray's part: where replicas run, their restarts, and the object store."""

import asyncio
import contextlib
import importlib.util
import logging
import math
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollout_grpc.cluster.options import ScaleOptions
from rollout_grpc.cluster.replicas import node
from rollout_grpc.cluster.replicas.buckets import Bucket, BucketRef
from rollout_grpc.cluster.replicas.messages import Command, Handshake, Reply
from rollout_grpc.cluster.replicas.replica import Replica
from rollout_grpc.core.errors import StartupError
from rollout_grpc.engine.options import EngineOptions

_ANSWER_SECONDS = 10.0
_FINAL_DEATHS = 5


@contextlib.contextmanager
def connection(address: str | None, local_cpus: int) -> Iterator[None]:
    """To the cluster at `address`, or else to a new local one. Ray must not be imported yet."""
    os.environ.update(node.QUIET, RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1")
    with contextlib.ExitStack() as cleanup:
        local = None
        if address is None:
            credentials = node.new_credentials()
            os.environ.update(credentials)
            local = node.LocalNode(local_cpus, credentials)
            cleanup.callback(local.stop)
        elif address != "auto":
            check_reachable(address)
        import ray

        address = local.wait_for_address() if local else address
        try:
            ray.init(address, log_to_driver=not local, logging_level=logging.ERROR)
        except Exception as error:  # Ray's share no base class.
            raise StartupError(
                f"Cannot join the Ray cluster at {address}: {_last_line(error)} The server must "
                "run on one of its nodes, with its RAY_AUTH_MODE and RAY_AUTH_TOKEN if it has any."
            ) from error
        cleanup.callback(ray.shutdown)
        yield


def check_installed() -> None:
    if importlib.util.find_spec("ray") is None:
        raise StartupError("--replicas needs Ray. Install it with: pip install 'rollout-grpc[ray]'")


def check_reachable(address: str) -> None:
    """Ray would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise StartupError(
            f"Cannot reach Ray at {address!r}: {error}. --ray-address takes the head's HOST:PORT."
        ) from None


@dataclass(frozen=True)
class Placement:
    """What one replica gets."""

    cpus: int
    gpus: float
    memory_share: float

    @classmethod
    def choose(cls, options: EngineOptions, scale: ScaleOptions, cpus: int) -> "Placement":
        import ray

        assert scale.replicas is not None
        nodes = [each["Resources"] for each in ray.nodes() if each["Alive"]]  # type: ignore[no-untyped-call]
        gpus = scale.gpus_per_replica
        if gpus is None:
            found = options.device is None and any(each.get("GPU") for each in nodes)
            gpus = scale.tensor_parallel if found or options.device == "cuda" else 0
        rooms = [
            int(min(each.get("CPU", 0) / cpus, each.get("GPU", 0) / gpus if gpus else math.inf))
            for each in nodes
        ]
        if sum(rooms) < scale.replicas:
            raise StartupError(
                f"Ray has room for {sum(rooms)} replicas with {cpus} CPUs and {gpus:g} GPUs each, "
                f"not for {scale.replicas}. Lower --replicas, --cpus-per-replica or "
                "--gpus-per-replica, or add nodes."
            )
        neighbours = math.ceil(scale.replicas / sum(room > 0 for room in rooms))
        return cls(cpus, gpus, min(gpus, 1) if gpus else 1 / neighbours)

    def shortage(self, replicas: int) -> str:
        """What is free now, if that is too little. Ray would let the actors wait without a word."""
        import ray

        free = ray.available_resources()
        cpus, gpus = free.get("CPU", 0), free.get("GPU", 0)
        enough = cpus >= replicas * self.cpus and gpus >= replicas * self.gpus
        return "" if enough else f"{cpus:g} CPUs and {gpus:g} GPUs"


def put_bucket(bucket: Bucket) -> BucketRef:
    import ray

    stored: Any = ray.put(bucket)
    return stored  # type: ignore[no-any-return]


def _node_ip() -> str:
    import ray

    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


class RayActor:
    """Implements `Actor`."""

    def __init__(self, load: Callable[[EngineOptions], Any], placement: Placement) -> None:
        import ray

        remote: Any = ray.remote(Replica)
        self._handle = remote.options(
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            max_restarts=-1,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        ).remote(load, put_bucket, _node_ip)
        self._used = False

    async def reach(self) -> None:
        import ray

        deaths = 0
        while True:
            answer = asyncio.ensure_future(self._handle.exit_if_used.remote())
            if self._used and not (await asyncio.wait([answer], timeout=_ANSWER_SECONDS))[0]:
                ray.kill(self._handle, no_restart=False)  # It is frozen.
            try:
                await answer
            except ray.exceptions.RayActorError as error:
                deaths += isinstance(error, ray.exceptions.ActorDiedError)
                if deaths >= _FINAL_DEATHS:
                    raise ConnectionError(_last_line(error)) from error
                await asyncio.sleep(0.2)
            else:
                self._used = True
                return

    async def start(self, options: EngineOptions) -> Handshake:
        answer: Handshake = await _answer(self._handle.start.remote(options))
        return answer

    async def send(self, commands: list[Command]) -> None:
        await _answer(self._handle.send.remote(commands))

    async def receive(self) -> list[Reply]:
        replies: list[Reply] = await _answer(self._handle.receive.remote())
        return replies


async def _answer(call: Any) -> Any:
    try:
        return await call
    except Exception as error:
        if isinstance(cause := getattr(error, "cause", None), StartupError):
            raise cause from None
        raise ConnectionError(_last_line(error)) from error


def _last_line(error: Exception) -> str:
    """Ray's messages run over many lines, and end with the cause."""
    lines = str(getattr(error, "cause", None) or error).strip().splitlines()
    return " ".join(lines[-1].split())[:400] if lines else type(error).__name__
