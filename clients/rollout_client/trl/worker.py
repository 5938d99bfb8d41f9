"""TRL's rollout worker, with a choice of transport."""

import math
import multiprocessing
import multiprocessing.queues
from typing import Any, cast

from trl.trainer import async_grpo_trainer as grpo
from trl.trainer.async_grpo_config import AsyncGRPOConfig

from rollout_client.trl.config import RolloutArguments, check_transport
from rollout_client.trl.loop import LoopFactory


class AsyncRolloutWorker(grpo.AsyncRolloutWorker):
    """Spawns the process that samples and scores rollouts.

    `transport` and `rollout_server` default to the config's. With "grpc", `loop_cls` samples from
    `rollout_server`, which may also be set as an attribute before `start`. With "http", it runs
    just as it does in TRL.
    """

    def __init__(
        self,
        config: AsyncGRPOConfig,
        loop_cls: type[grpo.AsyncRolloutLoop] = grpo.AsyncRolloutLoop,
        child_ready_timeout: int = 300,
        *,
        transport: str | None = None,
        rollout_server: str | None = None,
        **loop_kwargs: Any,
    ) -> None:
        defaults = config if isinstance(config, RolloutArguments) else RolloutArguments
        self.transport = defaults.transport if transport is None else transport
        check_transport(self.transport, rollout_server)
        self.rollout_server = defaults.rollout_server if rollout_server is None else rollout_server
        self._factory = LoopFactory(loop_cls, None)
        if self.transport == "grpc":
            loop_cls = cast(type[grpo.AsyncRolloutLoop], self._factory)
        super().__init__(config, loop_cls, child_ready_timeout, **loop_kwargs)
        self.rollout_buffer = _RolloutQueue(ctx=multiprocessing.get_context("spawn"))

    def start(self) -> None:
        if self.transport == "grpc" and self.rollout_server is None:
            raise ValueError("The worker has no server to sample from. Pass rollout_server.")
        self._factory.address = self.rollout_server
        super().start()


class _RolloutQueue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    def qsize(self) -> Any:
        """TRL logs the size, which macOS cannot tell. It leaves a NaN out of its metrics."""
        try:
            return super().qsize()
        except NotImplementedError:
            return math.nan
