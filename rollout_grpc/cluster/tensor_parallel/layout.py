"""Which part of a tensor a rank holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from rollout_grpc.core.errors import StartupError
from rollout_grpc.weights.tensors import Bytes, bytes_of


@dataclass(frozen=True)
class Layout:
    """A shard is these stretches of one dimension of the whole, laid end to end."""

    shape: tuple[int, ...]
    itemsize: int
    dimension: int
    stretches: tuple[range, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """This rank's. It is read off transformers' loader, so an update lands as a load does."""
        from transformers.distributed.sharding_utils import DtensorShardOperation

        placements = tensor.placements if isinstance(tensor, DTensor) else ()
        dimensions = {p.dim % tensor.ndim for p in placements if hasattr(p, "dim")}
        if not dimensions:
            return cls((tensor.numel(),), tensor.itemsize, 0, (range(tensor.numel()),))
        if len(dimensions) > 1:
            raise StartupError("The model's plan shards a tensor along two dimensions.")
        assert isinstance(tensor, DTensor)
        (dimension,) = dimensions
        line = [size if d == dimension else 1 for d, size in enumerate(tensor.shape)]
        places = torch.arange(tensor.shape[dimension]).view(line)
        shard = DtensorShardOperation(tensor).shard_tensor(places)
        assert shard is not None
        held = shard.flatten().numpy()
        runs = np.split(held, np.flatnonzero(np.diff(held) != 1) + 1)
        stretches = tuple(range(run[0], run[-1] + 1) for run in runs if len(run))
        return cls(tuple(tensor.shape), tensor.itemsize, dimension, stretches)

    @property
    def width(self) -> int:
        return sum(map(len, self.stretches))

    @property
    def is_whole(self) -> bool:
        return self.width == self.shape[self.dimension]

    def new_shard(self) -> Bytes:
        return np.empty(math.prod(self._grid(self.width)), np.uint8)

    def cut(self, whole: torch.Tensor, shard: Bytes) -> Bytes:
        """Fills `shard`, and returns it."""
        for there, here in self._pairs(whole, shard):
            here[:] = there
        return shard

    def paste(self, shard: Bytes, whole: torch.Tensor) -> None:
        for there, here in self._pairs(whole, shard):
            there[:] = here

    def select(self, tensor: torch.Tensor, dimension: int) -> torch.Tensor:
        """The same stretches of another tensor."""
        parts = [tensor.narrow(dimension, s.start, len(s)) for s in self.stretches]
        return torch.cat(parts, dimension)

    def _grid(self, width: int) -> tuple[int, int, int]:
        before, after = self.shape[: self.dimension], self.shape[self.dimension + 1 :]
        return math.prod(before), width, math.prod(after) * self.itemsize

    def _pairs(self, whole: torch.Tensor, shard: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        source = bytes_of(whole).reshape(self._grid(self.shape[self.dimension]))
        target, start = shard.reshape(self._grid(self.width)), 0
        for stretch in self.stretches:
            yield source[:, stretch.start : stretch.stop], target[:, start : start + len(stretch)]
            start += len(stretch)


def group_of(tensor: DTensor) -> ProcessGroup:
    """The ranks whose shards make up the tensor."""
    axis = next(i for i, place in enumerate(tensor.placements) if hasattr(place, "dim"))
    return tensor.device_mesh.get_group(axis)
