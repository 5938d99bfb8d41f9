"""TRL's rollout worker, with a choice of transport."""

from typing import Any

from trl.trainer import async_grpo_trainer as grpo
from trl.trainer.async_grpo_config import AsyncGRPOConfig

from rollout_client.training.server import Target
from rollout_client.trl.config import RolloutArguments, check_transport
from rollout_client.trl.grpo_loops import LoopFactory
from rollout_client.trl.internals.grpo_loop import GrpoWorkerBase


class AsyncRolloutWorker(GrpoWorkerBase):
    """Spawns the process that samples and scores rollouts.

    `transport` and `rollout_server` default to the config's. With "grpc", `loop_cls` samples from
    `rollout_server`, which may also be set as an attribute before `start`. With "http", it sends
    TRL's own requests to the rollout server at `vllm_server_base_url`. With "vllm", it runs just
    as it does in TRL.
    """

    _loop_bases: tuple[type, ...] = ()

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
        check_transport(self.transport)
        if rollout_server is not None and self.transport != "grpc":
            raise ValueError(
                f"rollout_server is {rollout_server!r}, but with transport={self.transport!r} the "
                "worker samples from vllm_server_base_url. Leave out one of the two."
            )
        self.rollout_server = defaults.rollout_server if rollout_server is None else rollout_server
        self._config = config
        self._users_loop = loop_cls
        super().__init__(config, loop_cls, child_ready_timeout, **loop_kwargs)

    def start(self) -> None:
        if self.transport != "vllm":
            target = self._target or self._configured_target()
            self._use_loop(LoopFactory(self._users_loop, self.transport, target, self._loop_bases))
        super().start()

    def _configured_target(self) -> Target:
        timeout = self._config.vllm_server_timeout
        if self.transport == "http":
            return Target(url=self._config.vllm_server_base_url.rstrip("/"), timeout=timeout)
        if self.rollout_server is None:
            raise ValueError("The worker has no server to sample from. Pass rollout_server.")
        return Target(address=self.rollout_server, timeout=timeout)
