"""TRL's trainer for agents in OpenEnv's sessions, on a rollout server."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

if find_spec("openenv") is None:
    raise ImportError("This needs OpenEnv. Install it with: pip install 'openenv>=0.10'")

from trl.experimental.async_grpo.openenv_harness import HarnessAsyncGRPOTrainer as TrlTrainer
from trl.trainer.async_grpo_trainer import Rollout, TurnRecord

from rollout_client.training.sampler import RetryingClient
from rollout_client.training.server import Target
from rollout_client.trl.async_grpo import AsyncGRPOTrainer
from rollout_client.trl.internals.harness import HarnessLoopBase, agent_samples_by_itself
from rollout_client.trl.internals.rows import VersionedTurn
from rollout_grpc.core.errors import PreconditionError

logger = logging.getLogger(__name__)


class HarnessLoop(HarnessLoopBase):
    """An outside agent's requests pass through OpenEnv's proxy, and so cannot name a version."""

    _rollout_target: Target

    async def generate_one(self, *args: Any, **kwargs: Any) -> Rollout:
        generate: Callable[..., Awaitable[Rollout]] = super().generate_one
        if self._outside_factory is None:
            return await generate(*args, **kwargs)
        before, oldest = await self.__client.served(self.model_version)
        rollout = await generate(*args, **kwargs)
        if not rollout.turns:
            return rollout
        after, newest = await self.__client.served()
        if after.instance_id != before.instance_id:
            logger.warning("The server restarted during a session, which is not trained on.")
            return self._unscorable
        # The counters of replicas are a moment old.
        sampled = after.counters.generated_tokens - before.counters.generated_tokens
        if not (sampled or after.replicas):
            raise PreconditionError(
                f"An agent has sampled, but not from the server at {self._rollout_target.address}, "
                "which has the trainer's weights. Send its requests to that server's --http-port."
            )
        return replace(rollout, turns=[_between(t, oldest, newest) for t in rollout.turns])

    @asynccontextmanager
    async def _rollout_connection(self) -> AsyncIterator[None]:
        if self._outside_factory is not None:
            _point_at(self._outside_factory, self._rollout_target)
        self.__client = RetryingClient(self._rollout_target)
        async with self.__client, super()._rollout_connection():  # type: ignore[misc]
            yield

    def _captured_turns(self, trace: Any, turns: list[TurnRecord]) -> list[TurnRecord]:
        adapter, versioned = self._rollout_target.adapter, list[TurnRecord]()
        for captured, turn in zip(trace.turns, turns, strict=True):
            model = captured.metadata.get("model") or captured.response.get("model")
            if adapter and model and model != adapter:
                raise ValueError(
                    f"The agent sampled from the model {model!r}, but the LoRA that is being "
                    f"trained is served as {adapter!r}. Have each session ask for its factory's "
                    "`model`, or set merge_lora=True."
                )
            choice = (captured.response.get("choices") or [{}])[0]
            versions = tuple(choice.get("policy_versions") or ())
            versioned.append(VersionedTurn(**vars(turn), policy_versions=versions))
        return versioned


def _between(turn: Any, oldest: int, newest: int) -> VersionedTurn:
    """Where the capture has dropped the versions, a token counts as old as it can be."""
    if len(turn.policy_versions) == len(turn.output_ids):
        return turn  # type: ignore[no-any-return]
    versions = (oldest,) * len(turn.output_ids)
    return replace(turn, policy_versions=versions, newest_version=newest)  # type: ignore[no-any-return]


def _point_at(factory: Any, target: Target) -> None:
    """The attributes are those of OpenEnv's `HarborSessionFactory`. TRL sets `model` too."""
    is_trainers_own = target.token is not None
    if is_trainers_own:
        if not (hasattr(factory, "llm_url") and hasattr(factory, "api_key")):
            raise PreconditionError(
                f"{type(factory).__name__} lacks the attributes llm_url and api_key, so its agent "
                "cannot be sent to the trainer's own server. Add them, or start a server with "
                "--http-port, send the agent there, and set rollout_server to its gRPC address."
            )
        factory.llm_url, factory.api_key = target.url, target.token
    if target.adapter and not hasattr(factory, "model"):
        logger.warning(
            "%s has no attribute `model`. Unless its agent asks for the model %r, it samples from "
            "the untrained base model.",
            *(type(factory).__name__, target.adapter),
        )
    if target.adapter or is_trainers_own:
        factory.model = target.adapter or target.model


class HarnessAsyncGRPOTrainer(TrlTrainer, AsyncGRPOTrainer):
    """TRL's `HarnessAsyncGRPOTrainer`, with the same arguments."""

    def _after_construction(self) -> None:
        super()._after_construction()
        if self._link is not None and self.rollout_worker is not None:
            self.rollout_worker._loop_bases = (HarnessLoop,)
            if self._has_outside_agent:  # Then the worker samples nothing, and only asks over gRPC.
                self.rollout_worker.transport = "grpc"

    @property
    def _has_outside_agent(self) -> bool:
        return self._link is not None and agent_samples_by_itself(self)

    @property
    def _has_versions(self) -> bool:
        return self._has_outside_agent or super()._has_versions

    @property
    def _needs_http(self) -> bool:
        return self._has_outside_agent or super()._needs_http
