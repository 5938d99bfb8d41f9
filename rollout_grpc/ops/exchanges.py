"""How a sharded model's exchanges between ranks appear to the operators: as hooks on modules."""

from abc import ABC, abstractmethod

import torch
from torch import nn


class Exchange:
    """A hook that must run whenever its module does. The module's forward pass may be replaced."""


class OutputSum(Exchange, ABC):
    """A forward hook that sums over the ranks. A kernel that ends with its module calls `of`."""

    def __call__(self, module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        return self.of(output)

    @abstractmethod
    def of(self, part: torch.Tensor) -> torch.Tensor:
        """It may overwrite `part`."""


def output_sum(module: nn.Module) -> OutputSum | None:
    return next((h for h in module._forward_hooks.values() if isinstance(h, OutputSum)), None)


def is_sharded(model: nn.Module) -> bool:
    return getattr(model, "_device_mesh", None) is not None
