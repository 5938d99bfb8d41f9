"""A rank's part of a LoRA adapter."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from rollout_grpc.cluster.tensor_parallel.layout import Layout, group_of
from rollout_grpc.model.lora import Lora, LoraFactors
from rollout_grpc.runners.interface import Context, Runner
from rollout_grpc.scheduling.plan import Span


class AdapterCutter:
    """All ranks make theirs at the same time, since it runs a step.

    A plan says how a weight is split, but only a step shows what a wrapped layer takes and gives.
    """

    def __init__(self, model: nn.Module, served: nn.Module, runner: Runner) -> None:
        """`served` is what the runner calls: `model`, or its `local_model`."""
        self._modules, self._served = dict(model.named_modules()), dict(served.named_modules())
        self._widths: dict[str, tuple[int, int]] = {}
        with ExitStack() as hooks:
            for name, module in self._served.items():
                if isinstance(module, nn.Linear) and isinstance(module.weight, DTensor):
                    hooks.enter_context(module.register_forward_hook(partial(self._watch, name)))
            runner.allocate(1)
            runner.forward([Span.of([0], [0])], [Context([0])])

    def cut(self, lora: Lora) -> Lora:
        return Lora({name: self._cut(name, factors) for name, factors in lora.factors.items()})

    def _watch(self, name: str, _: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        self._widths[name] = inputs[0].shape[-1], output.shape[-1]

    def _cut(self, name: str, factors: LoraFactors) -> LoraFactors:
        weight: Any = self._modules[name].weight
        a, b, reduce = factors.a.to(weight.device), factors.b.to(weight.device), None
        served: Any = self._served[name].weight
        # A plain layer is adapted before its exchange, and a wrapped one after it.
        taken, given = self._widths.get(name, (a.shape[1], b.shape[0]))
        if is_plain := isinstance(weight, DTensor) and not isinstance(served, DTensor):
            given, taken = served.shape
        if given < b.shape[0]:
            b = Layout.of(weight).select(b, 0)
        if taken < a.shape[1]:
            a = Layout.of(weight).select(a, 1)
            reduce = None if is_plain else partial(_summed, group_of(weight))
        return LoraFactors(a, b, factors.scale, reduce)


def _summed(group: distributed.ProcessGroup, part: torch.Tensor) -> torch.Tensor:
    distributed.all_reduce(part, group=group)
    return part
