"""What each of verl's workers holds of a replica. The replica's first worker acts for all."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import ray
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from rollout_client import AsyncRolloutClient, LoraWeights, WeightSource
from rollout_client.verl.settings import NAME, Settings, actor_name
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.peft_folders import scales_of, why_not_servable

ADAPTER = "policy"

_Pairs = AsyncIterator[tuple[str, Any]]


class ServerAdapter(BaseRollout):
    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any = None, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        Settings.of(self.config)
        replica, rank = divmod(int(os.environ["RANK"]), self.config.tensor_model_parallel_size)
        self.replica_rank = replica if replica_rank == -1 else replica_rank
        self.is_leader_rank = rank == 0
        # It lasts, since it holds what deltas are found against.
        self._client: AsyncRolloutClient | None = None

    @cached_property
    def _server(self) -> Any:
        """It starts after the workers."""
        return ray.get_actor(actor_name(self.replica_rank))

    async def resume(self, tags: Sequence[str]) -> None:
        """The weights' memory comes back with the update itself."""
        if self.is_leader_rank and "kv_cache" in tags:
            await self._server.wake_up.remote()

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        *,
        global_steps: int | None = None,
        peft_config: Mapping[str, Any] | None = None,
        base_sync_done: bool = False,
    ) -> None:
        if wire_format != "named_tensors":
            raise InvalidRequestError(f"{NAME} takes whole tensors, not {wire_format!r}.")
        pairs = ensure_async_iterator(weights)
        try:
            if not self.is_leader_rank:
                return
            if peft_config and base_sync_done:
                await self._push(await _lora(pairs, peft_config), global_steps, ADAPTER)
            else:
                # The base of a LoRA is the same at every step.
                version = 0 if peft_config else global_steps
                await self._push(_pulled(pairs, asyncio.get_running_loop()), version)
        finally:
            # Each tensor is gathered or broadcast, and the other ranks wait for this one's part.
            async for _ in pairs:
                pass

    async def _push(self, source: WeightSource, version: int | None, adapter: str = "") -> None:
        contact = await self._server.contact.remote()
        self._client = self._client or AsyncRolloutClient(contact.address, **contact.client_options)
        update = await self._client.push_weights(
            source,
            policy_version=contact.version if version is None else version,
            adapter=adapter,
            in_flight="recompute",
        )
        await self._server.note_update.remote(update.policy_version, adapter)


def _pulled(pairs: _Pairs, loop: asyncio.AbstractEventLoop) -> Iterator[tuple[str, Any]]:
    """For the sending thread. Each is made on the worker's loop once the last has been sent."""

    async def pull() -> tuple[str, Any] | None:
        return await anext(pairs, None)

    while pair := asyncio.run_coroutine_threadsafe(pull(), loop).result():
        yield pair


async def _lora(pairs: _Pairs, config: Mapping[str, Any]) -> LoraWeights:
    tensors = [(name, tensor.detach().clone()) async for name, tensor in pairs]
    shapes = {name: tensor.shape for name, tensor in tensors}
    if reason := why_not_servable(config, shapes):
        raise InvalidRequestError(
            f"The LoRA cannot be served as an adapter, since {reason}. Set model.lora.merge=True."
        )
    return LoraWeights(tensors, scales_of(config, shapes))
