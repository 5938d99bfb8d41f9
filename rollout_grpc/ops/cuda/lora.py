"""LoRA in a form that a graph can hold: the same operators, whichever adapters a step has."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rollout_grpc.model.devices import to_device
from rollout_grpc.model.lora import Lora

NO_ADAPTER = 0
_MIN_RANK = 16
MAX_TOTAL_RANK = 512
"""Every row is multiplied by all the adapters in the bank, which beyond this would not pay."""


class AdapterBank:
    """Copies of some adapters' factors, side by side along the rank, at addresses that stay."""

    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self.numbers: WeakKeyDictionary[Lora, int] = WeakKeyDictionary()
        """Of the adapters that it holds."""
        self._modules = modules
        self._factors: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        """A, and B transposed."""
        self._owners = torch.empty(_MIN_RANK, dtype=torch.int64, device=device)

    def grow_for(self, loras: Collection[Lora]) -> bool:
        """Returns whether it had to, and so has moved. It never shrinks."""
        rank = max(len(self._owners), 1 << (total_rank(loras) - 1).bit_length())
        like = {name: (f.a, f.b.T) for lora in loras for name, f in lora.factors.items()}
        if rank == len(self._owners) and like.keys() <= self._factors.keys():
            return False
        self._factors = {
            name: (a.new_zeros((rank, a.shape[1])), b.new_zeros((rank, b.shape[1])))
            for name, (a, b) in (self._factors | like).items()
        }
        self._owners = self._owners.new_empty(rank)
        return True

    def load(self, loras: Collection[Lora]) -> None:
        """Replaces what it holds."""
        self.numbers.clear()
        for a, _ in self._factors.values():
            a.zero_()
        owners, start = np.full(len(self._owners), -1), 0
        for number, lora in enumerate(loras, NO_ADAPTER + 1):
            for name, factors in lora.factors.items():
                a, b = (bank[start : start + len(factors.a)] for bank in self._factors[name])
                # The scale goes into A, where an overflow cannot reach another adapter's rows.
                torch.mul(factors.a, factors.scale, out=a)
                b.copy_(factors.b.T)
            owners[start : start + lora.rank] = number
            start += lora.rank
        self._owners.copy_(to_device(owners, self._owners.device))
        self.numbers.update({lora: number for number, lora in enumerate(loras, NO_ADAPTER + 1)})

    @contextmanager
    def applied(self, numbers: torch.Tensor) -> Iterator[None]:
        """Within the block, each row is changed by the adapter of its number."""
        foreign = numbers[:, None] != self._owners
        with ExitStack() as hooks:
            for name, (a, b) in self._factors.items():
                hook = partial(_add, a, b, foreign)
                hooks.enter_context(self._modules[name].register_forward_hook(hook))
            yield


def total_rank(loras: Collection[Lora]) -> int:
    return sum(lora.rank for lora in loras)


def _add(
    a: torch.Tensor,
    b: torch.Tensor,
    foreign: torch.Tensor,
    _: nn.Module,
    inputs: tuple[torch.Tensor, ...],
    output: torch.Tensor,
) -> torch.Tensor:
    low_rank = functional.linear(inputs[0].flatten(0, -2).to(a.dtype), a).masked_fill_(foreign, 0)
    flat = output.flatten(0, -2)
    return flat.addmm_(low_rank.to(flat.dtype), b.to(flat.dtype)).view(output.shape)
