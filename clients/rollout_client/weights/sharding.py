"""The tensors of a model that FSDP or DeepSpeed has sharded. Gathering one takes every rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

from rollout_client.weights.tensors import is_instance
from rollout_grpc.core.slices import Slice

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


def gathered_unless_in_slices(tensor: Any) -> torch.Tensor:
    kept: torch.Tensor = tensor
    return kept if is_held_in_slices(tensor) else gathered(tensor)


def local_shard(tensor: Any) -> torch.Tensor:
    """What this rank holds of a parameter. It needs no other rank."""
    shard: torch.Tensor = getattr(tensor, "ds_tensor", tensor).detach()
    return shard.to_local() if hasattr(shard, "to_local") else shard


def is_dtensor(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def is_held_in_slices(tensor: Any) -> bool:
    """Whether it is a DTensor of which each rank holds one box of final values."""
    if not is_dtensor(tensor):
        return False
    cuts = [
        (getattr(placement, "dim", None), size)
        for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    ]
    for at, placement in enumerate(tensor.placements):
        dim = cuts[at][0]
        if dim is None and not placement.is_replicate():
            return False
        # FSDP2 over tensor parallelism cuts in the other order, which still leaves one box.
        later = math.prod(size for other, size in cuts[at + 1 :] if other == dim)
        if getattr(placement, "split_factor", 1) not in (1, later):
            return False
    return True


def held_slice(tensor: Any, ranks: Sequence[int]) -> tuple[Slice, list[int]] | None:
    """This rank's box of a DTensor, and those of `ranks` that hold the same one.

    Where a mesh is one of several side by side, each has all values. The first rank's stands for
    them, and on the others the result is None.
    """
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None or ranks[0] not in mesh.mesh:
        return None
    index = tuple(
        slice(None) if placement.is_replicate() else at
        for placement, at in zip(tensor.placements, coordinate, strict=True)
    )
    holders = sorted(set(mesh.mesh[index].flatten().tolist()).intersection(ranks))
    (chunk,) = tensor.__create_chunk_list__()  # As torch's distributed checkpoints find it.
    return Slice(tuple(chunk.offsets), tuple(chunk.sizes)), holders


def _is_fsdp2(module: object) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FSDPModule")
