"""AsyncGRPO's rollout loop on each transport, in the worker's process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord

from rollout_client.training.sampler import Sampler, truncates
from rollout_client.training.server import Target
from rollout_client.trl.internals.grpo_loop import HttpLoop, LoopWithoutHttp
from rollout_client.trl.internals.rows import VersionedTurn
from rollout_client.trl.options import sampling_options


class GrpcLoop(LoopWithoutHttp):
    """Its attributes have two underscores, to stay clear of those of the user's class."""

    async def generate_one_turn(self, prompt_ids: list[int]) -> TurnRecord:
        (sample,) = await self.__sampler.sample(prompt_ids, **self.__options)
        tops = [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in sample.top_logprobs]
        self._add_to_rate("server/cached_prompt_frac", sample.cached_prompt_tokens, len(prompt_ids))
        return VersionedTurn(
            prompt_ids,
            list(sample.token_ids),
            list(sample.logprobs),
            output_sampling_mask=await self.__sampler.candidates(sample) or None,
            output_sampler_logprobs=tops or None,
            policy_versions=sample.policy_versions,
        )

    @asynccontextmanager
    async def _rollout_connection(self) -> AsyncIterator[None]:
        options = sampling_options(self.config)
        self.__options = options | {
            "stop_token_ids": self.eos_token_ids,
            "top_logprobs": self.num_sampler_logprobs,
            "return_sampling_mask": truncates(options),
        }
        self.__sampler = Sampler(self._rollout_target, lambda: self.model_version, self.config.seed)
        async with self.__sampler:
            yield

    async def _rollout_server_metrics(self) -> dict[str, float]:
        return await self.__sampler.load()


@dataclass
class LoopFactory:
    """Builds a user's loop on top of ours. A class made at run time could not be pickled."""

    loop_cls: type[AsyncRolloutLoop]
    transport: str
    target: Target
    bases: tuple[type, ...] = ()
    """More of ours, which go above the transport's."""

    def __call__(self, **arguments: object) -> AsyncRolloutLoop:
        ours = (*self.bases, GrpcLoop if self.transport == "grpc" else HttpLoop)
        # The user's class comes first, so that its `super()` calls reach ours.
        bases = ours if issubclass(ours[0], self.loop_cls) else (self.loop_cls, *ours)
        composed = type(self.loop_cls.__name__, bases, {"_rollout_target": self.target})
        loop: AsyncRolloutLoop = composed(**arguments)
        return loop
