"""LoRA adapters, applied to some rows of a batch and not to others."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional


class LoraFactors(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale: float


@dataclass(frozen=True, eq=False)
class Lora:
    """By module name. Its modules must see one row per token, as a decoder's projections do."""

    factors: Mapping[str, LoraFactors]

    @property
    def rank(self) -> int:
        return max(len(a) for a, _, _ in self.factors.values())

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b, _ in self.factors.values())


@contextmanager
def adapted(
    modules: Mapping[str, torch.nn.Module], rows: Mapping[Lora, torch.Tensor]
) -> Iterator[None]:
    """Within the block, each adapter acts on its rows, counted over all leading dimensions."""
    by_module = defaultdict(list)
    for lora, indices in rows.items():
        for name, factors in lora.factors.items():
            by_module[name].append((factors, indices))
    with ExitStack() as hooks:
        for name, parts in by_module.items():
            hooks.enter_context(modules[name].register_forward_hook(partial(_add_lora, parts)))
        yield


def _add_lora(
    parts: list[tuple[LoraFactors, torch.Tensor]],
    module: torch.nn.Module,
    inputs: tuple[torch.Tensor, ...],
    output: torch.Tensor,
) -> torch.Tensor:
    x, flat = inputs[0].flatten(0, -2), output.flatten(0, -2)
    for (a, b, scale), indices in parts:
        # PEFT computes in the adapter's dtype, which may be wider than the model's.
        change = functional.linear(functional.linear(x[indices].to(a.dtype), a), b) * scale
        flat[indices] = (flat[indices] + change).to(flat.dtype)
    return flat.view(output.shape)
