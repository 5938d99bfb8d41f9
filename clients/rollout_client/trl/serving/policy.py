"""The forms in which a trainer's model can travel."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from rollout_client.weights.adapters import LoraWeights

Tensors: TypeAlias = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Its tensors are gathered as they are read, so every rank must read them."""

    model: Any
    travels_as_adapter: bool
    merged: Callable[[], Tensors]
    base: Callable[[], Tensors]
    unsharded: Callable[[list[Any]], AbstractContextManager[object]] = nullcontext
    """Under DeepSpeed, a parameter has its values only inside this."""

    def adapter(self) -> LoraWeights:
        parameters = [p for name, p in self.model.named_parameters() if "lora_" in name]
        with self.unsharded(parameters):
            lora = LoraWeights.of(self.model)
            tensors = [(name, self._whole(tensor)) for name, tensor in lora.tensors]
        return replace(lora, tensors=tensors)

    def _whole(self, tensor: Any) -> torch.Tensor:
        if hasattr(tensor, "full_tensor"):
            tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
        whole: torch.Tensor = tensor.detach().clone()
        return whole
