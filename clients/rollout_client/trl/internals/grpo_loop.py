"""AsyncGRPO's loop and worker."""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn, cast

import numpy as np
from trl.trainer import async_grpo_trainer as grpo

from rollout_client.training.server import Target
from rollout_client.trl import over_http
from rollout_client.trl.internals import rebound, require, workers
from rollout_client.trl.internals.rows import VERSION_KEYS, chain_with_versions
from rollout_client.trl.rollouts import FROM_OUTSIDE

require(
    grpo,
    {
        "AsyncRolloutLoop": (
            f"{workers.LOOP_NAMES} _check_sampling_replay _control_loop _init_kv_cap _score_group"
        )
    },
    {
        "AsyncRolloutLoop.__init__": workers.LOOP_ATTRIBUTES,
        "AsyncRolloutLoop._generate_loop": "_chain_to_sequences",
        "AsyncRolloutWorker.__init__": f"{workers.WORKER_ATTRIBUTES} _loop_cls",
    },
)


class _VersionedLoop(grpo.AsyncRolloutLoop):
    """Leaves the versions of each sample's tokens in its metrics."""

    _rollout_target: Target

    async def _generate_loop(self, stop_event: asyncio.Event) -> None:
        trls = grpo.AsyncRolloutLoop._generate_loop
        await rebound(trls, _chain_to_sequences=chain_with_versions)(self, stop_event)

    async def _score_group(self, group: grpo.RolloutGroup) -> list[grpo.RolloutSample]:
        samples = await super()._score_group(group)
        rows = [row for rows in group.completions_sequences for row in rows] if samples else []
        for sample, row in zip(samples, rows, strict=True):
            # A turn that a user's loop made itself has no versions. It is no older than its group.
            known = vars(row)["policy_versions"]
            if self._rollout_target.adapter and np.isnan(known).any():
                sample.metrics[FROM_OUTSIDE] = True
            versions = np.nan_to_num(known, nan=group.model_version)
            newest = max(versions.max(), vars(row)["newest_version"])
            summary = map(float, (versions.min(), versions.mean(), newest))
            sample.metrics.update(zip(VERSION_KEYS, summary, strict=True))
        return samples


class LoopWithoutHttp(workers.LoopBase, _VersionedLoop):
    async def _check_sampling_replay(self) -> None:
        """Our server always has processed logprobs and candidate sets."""

    async def _init_kv_cap(self) -> None:
        """Our server queues what its cache has no room for."""

    async def _control_loop(self, stop_event: asyncio.Event) -> None:
        """So there is no cap to adjust."""

    async def _post(self, path: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{type(self).__name__} posts to {path}, but transport is 'grpc'. "
            "Sample with `super().generate_one_turn(...)`, or set transport='http'."
        )


class HttpLoop(workers.LoopBase, grpo.AsyncRolloutLoop):
    """TRL builds, sends and reads each request. This adds the token and the version."""

    __has_sampled = False

    async def _check_sampling_replay(self) -> None:
        """The first use of the session."""
        assert self.session is not None
        over_http.authorize(self.session, self._rollout_target)
        self.vllm_server_url = self.config.vllm_server_base_url = self._rollout_target.url
        await super()._check_sampling_replay()

    async def _post(self, path: str, payload: Any, *args: Any, **kwargs: Any) -> Any:
        self.__has_sampled |= "model" in payload
        payload = over_http.for_policy(payload, self._rollout_target, self.model_version)
        return await super()._post(path, payload, *args, **kwargs)

    async def _score_group(self, group: grpo.RolloutGroup) -> list[grpo.RolloutSample]:
        samples = await super()._score_group(group)
        if self._rollout_target.adapter and not self.__has_sampled:
            for sample in samples:
                sample.metrics[FROM_OUTSIDE] = True
        return samples


class GrpoWorkerBase(workers.WorkerBase, grpo.AsyncRolloutWorker):
    def _use_loop(self, factory: Callable[..., grpo.AsyncRolloutLoop]) -> None:
        self._loop_cls = cast(type[grpo.AsyncRolloutLoop], factory)
