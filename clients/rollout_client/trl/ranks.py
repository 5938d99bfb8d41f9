"""The ranks as accelerate counts them, which on XLA have no process group."""

from typing import Any, TypeVar

import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from rollout_client.training.ranks import Ranks

T = TypeVar("T")


class AccelerateRanks(Ranks):
    @property
    def is_main(self) -> bool:
        return bool(PartialState().is_main_process)

    def _world_size(self) -> int:
        return int(PartialState().num_processes)

    def _all_gather(self, value: T) -> list[T]:
        return super()._all_gather(value) if dist.is_initialized() else gather_object([value])

    def _broadcast_list(self, message: list[Any]) -> None:
        if dist.is_initialized():
            super()._broadcast_list(message)
        else:
            broadcast_object_list(message)
