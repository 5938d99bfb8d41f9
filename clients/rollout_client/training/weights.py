"""The forms in which a trainer's model can travel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedModel

from rollout_client.weights.adapters import LoraWeights
from rollout_client.weights.modules import ModuleTensors
from rollout_client.weights.sharding import gathered, is_held_in_slices, is_sharded, local_shard
from rollout_grpc.core.catalog import unwrap

Tensors: TypeAlias = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True, kw_only=True)
class PolicyWeights:
    """A sharded model's tensors are gathered as they are read, so every rank must read them."""

    model: Callable[[], Any]
    """It is asked for each time, because FSDP1 puts a wrapper in the model's place."""
    travels_as_adapter: bool
    trained_apart: tuple[str, str] | None
    """The names of the embeddings and the head, if training can make the two differ."""

    @property
    def is_sharded(self) -> bool:
        return is_sharded(self.model())

    @property
    def is_held_in_slices(self) -> bool:
        """As under FSDP2, where each rank can send its own."""
        return any(map(is_held_in_slices, self.model().parameters()))

    def merged(self) -> ModuleTensors:
        return ModuleTensors(self.model())

    def base(self) -> ModuleTensors:
        return ModuleTensors(self.model(), merge=False)

    def adapter(self) -> LoraWeights:
        lora = LoraWeights.of(self.model())
        return replace(lora, tensors=[(name, gathered(t).detach()) for name, t in lora.tensors])

    def checksums(self, *, of_adapter: bool) -> list[float]:
        """Of what this rank holds. They show a change at a small part of a sync's cost."""
        return [
            local_shard(tensor).sum(dtype=torch.float32).item()
            for name, tensor in self.merged().originals()
            if "lora_" in name or not of_adapter
        ]


def bare_model(model: torch.nn.Module) -> Any:
    """The transformers model inside any wrappers of PEFT, FSDP and `torch.compile`."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def trained_apart(model: torch.nn.Module) -> tuple[str, str] | None:
    """The names of the embeddings and the head, if either is trained without the other.

    Call it before the model is wrapped in FSDP1, which hides the parameters.
    """
    bare = bare_model(model)
    ends = bare.get_input_embeddings(), bare.get_output_embeddings()
    if ends[1] is None:
        return None
    embeddings, head = (
        {id(p) for name, p in end.named_parameters() if p.requires_grad and "bias" not in name}
        for end in ends
    )
    if embeddings == head:
        return None
    names = {module: f"{unwrap(name)}.weight" for name, module in bare.named_modules()}
    return names[ends[0]], names[ends[1]]
