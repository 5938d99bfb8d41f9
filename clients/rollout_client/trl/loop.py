"""The rollout loop that samples over gRPC, in the worker's process."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord

from rollout_client import AsyncRolloutClient
from rollout_client.trl.config import sampling_params
from rollout_client.trl.internals import LoopBase, VersionedTurn
from rollout_grpc.core.errors import PreconditionError, RolloutError

_INFO_SECONDS = 2


class GrpcLoop(LoopBase):
    """Its attributes have two underscores, to stay clear of those of the user's class."""

    rollout_server: str

    async def generate_one_turn(self, prompt_ids: list[int]) -> TurnRecord:
        sampling = self.__sampling
        (sample,) = await self.__client.generate(
            prompt_ids,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            seed=self.__seeds.getrandbits(64),
            # TRL tells a finished reply from a cut one by its last token, so only its ids may stop.
            stop_token_ids=self.eos_token_ids,
            ignore_eos=True,
            top_logprobs=self.num_sampler_logprobs,
            return_sampling_mask=self.__truncates,
            min_policy_version=self.model_version,
        )
        newest = max(sample.policy_versions, default=0)
        if 0 < self.model_version < newest:
            raise PreconditionError(
                f"The server at {self.rollout_server} sampled with version {newest}, but this "
                f"trainer is at {self.model_version}, so something else sends it weights. "
                "Give each run a server of its own."
            )
        # TRL has no way to say "the whole vocabulary" for one token among truncated ones.
        candidates = [list(mask or range(self.__vocab_size)) for mask in sample.sampling_masks]
        tops = [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in sample.top_logprobs]
        return VersionedTurn(
            prompt_ids,
            list(sample.token_ids),
            list(sample.logprobs),
            output_sampling_mask=candidates or None,
            output_sampler_logprobs=tops or None,
            policy_versions=sample.policy_versions,
        )

    @contextlib.asynccontextmanager
    async def _rollout_connection(self) -> AsyncIterator[None]:
        timeout = self.config.vllm_server_timeout
        async with AsyncRolloutClient(self.rollout_server, timeout=timeout) as self.__client:
            await self.__client.wait_until_ready(timeout)
            self.__vocab_size = (await self.__client.info()).vocab_size
            self.__sampling = sampling = sampling_params(self.config)
            self.__truncates = (
                0 < sampling.top_k < self.__vocab_size or sampling.top_p < 1 or sampling.min_p > 0
            )
            # The version keeps a resumed run from repeating the draws that the first began with.
            self.__seeds = random.Random(f"{self.config.seed}/{self.model_version}")
            yield

    async def _rollout_server_metrics(self) -> dict[str, float]:
        try:
            info = await asyncio.wait_for(self.__client.info(), _INFO_SECONDS)
        except (RolloutError, TimeoutError):
            return {}  # A lost server is for the sampling calls to report.
        return {
            "server/running_sequences": info.running_sequences,
            "server/waiting_sequences": info.waiting_sequences,
            "server/kv_cache_usage_frac": info.kv_cache_tokens_used / info.kv_cache_tokens,
        }


@dataclass
class LoopFactory:
    """Builds a user's loop on top of ours. A class made at run time could not be pickled."""

    loop_cls: type[AsyncRolloutLoop]
    address: str | None

    def __call__(self, **arguments: Any) -> AsyncRolloutLoop:
        # The user's class comes first, so that its `super()` calls reach ours.
        bases = (GrpcLoop,) if self.loop_cls is AsyncRolloutLoop else (self.loop_cls, GrpcLoop)
        composed = type(self.loop_cls.__name__, bases, {"rollout_server": self.address})
        loop: AsyncRolloutLoop = composed(**arguments)
        return loop
