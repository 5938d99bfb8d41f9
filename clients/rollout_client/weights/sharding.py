"""Whole tensors out of a model that FSDP or DeepSpeed has sharded. Every rank must take part."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

from rollout_client.weights.tensors import is_instance

if TYPE_CHECKING:
    import torch


def is_fsdp1(module: object) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def has_flat_shards(model: torch.nn.Module) -> bool:
    """Under FSDP1 and ZeRO-3, a parameter has neither its shape nor its values until gathered."""
    return any(map(is_fsdp1, model.modules())) or any(
        hasattr(parameter, "ds_id") for parameter in model.parameters()
    )


def is_sharded(model: torch.nn.Module) -> bool:
    return (
        has_flat_shards(model)
        or any(map(_is_fsdp2, model.modules()))
        or any(hasattr(parameter, "full_tensor") for parameter in model.parameters())
    )


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass alone, FSDP2 leaves gathered copies, cast for computing, in place."""
    for module in filter(_is_fsdp2, model.modules()):
        module.reshard()  # type: ignore[operator]


def summoned(unit: Any) -> AbstractContextManager[None]:
    """Inside this, an FSDP1 unit has its own parameters whole, but not those of nested units."""
    context = unit.summon_full_params(unit, recurse=False, writeback=False)
    return cast("AbstractContextManager[None]", context)


def gathered(tensor: Any) -> torch.Tensor:
    """A DTensor's or a ZeRO-3 parameter's whole value. Any other tensor is returned as it is."""
    whole: torch.Tensor = tensor
    if hasattr(tensor, "full_tensor"):
        # An offloaded shard has to be back on its device for the collective.
        whole = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    elif hasattr(tensor, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            whole = tensor.detach().clone()
    return whole


def local_shard(tensor: Any) -> torch.Tensor:
    """What this rank holds of a parameter. It needs no other rank."""
    shard: torch.Tensor = getattr(tensor, "ds_tensor", tensor).detach()
    return shard.to_local() if hasattr(shard, "to_local") else shard


def _is_fsdp2(module: object) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FSDPModule")
