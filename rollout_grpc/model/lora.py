"""LoRA adapters, applied to some rows of a batch and not to others."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from rollout_grpc.core.errors import PreconditionError


class LoraFactors(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale: float
    reduce: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Sums `x @ a.T` over the ranks, where the layer's inputs are sharded."""


@dataclass(frozen=True, eq=False)
class Lora:
    """By module name. Its modules must see one row per token, as a decoder's projections do."""

    factors: Mapping[str, LoraFactors]

    @property
    def rank(self) -> int:
        return max(len(factors.a) for factors in self.factors.values())

    @property
    def nbytes(self) -> int:
        return sum(factors.a.nbytes + factors.b.nbytes for factors in self.factors.values())


@contextmanager
def adapted(
    modules: Mapping[str, torch.nn.Module],
    rows: Mapping[Lora, torch.Tensor | slice],
    row_count: int | None = None,
) -> Iterator[None]:
    """Within the block, each adapter acts on its rows, counted over all leading dimensions.

    `row_count` is how many rows the batch has. A module that sees another number raises.
    """
    by_module = defaultdict(list)
    for lora, indices in rows.items():
        for name, factors in lora.factors.items():
            by_module[name].append((factors, indices))
    with ExitStack() as hooks:
        for name, parts in by_module.items():
            hook = partial(_add_lora, name, parts, row_count)
            # Before any exchange between ranks, as in the kernels.
            hooks.enter_context(modules[name].register_forward_hook(hook, prepend=True))
        yield


def check_rows(name: str, rows: int, row_count: int | None) -> None:
    if row_count not in (None, rows):
        raise PreconditionError(
            f"{name!r} does not see one row for each token, so it cannot be adapted for some "
            "requests only. Push the adapter merged, or leave this module out of it."
        )


def _add_lora(
    name: str,
    parts: list[tuple[LoraFactors, torch.Tensor | slice]],
    row_count: int | None,
    module: torch.nn.Module,
    inputs: tuple[torch.Tensor, ...],
    output: torch.Tensor,
) -> torch.Tensor:
    x, flat = inputs[0].flatten(0, -2), output.flatten(0, -2)
    check_rows(name, len(x), row_count)
    for (a, b, scale, reduce), indices in parts:
        if not isinstance(indices, slice) and len(indices) == len(x):
            indices = slice(None)
        low_rank = functional.linear(x[indices].to(a.dtype), a)
        change = functional.linear(reduce(low_rank) if reduce else low_rank, b).to(flat.dtype)
        if isinstance(indices, slice):
            flat[indices].add_(change, alpha=scale)
        else:
            flat.index_add_(0, indices, change, alpha=scale)
    return flat.view(output.shape)
