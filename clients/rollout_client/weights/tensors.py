"""Torch's tensors and numpy's arrays, told apart without importing torch, which may be absent."""

import sys
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from rollout_grpc.core.weights import DType

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "torch.Tensor | NDArray[Any]"


class ArrayLike(Protocol):
    """What numpy can read, such as a JAX array."""

    def __array__(self) -> NDArray[Any]: ...


def is_instance(value: object, home: str, kind: str) -> bool:
    # Torch, PEFT and their like take seconds to import, and whoever has their objects has done so.
    return isinstance(value, getattr(sys.modules.get(home), kind, ()))


def is_torch_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    return is_instance(value, "torch", "Tensor")


def is_module(value: object) -> "TypeGuard[torch.nn.Module]":
    return is_instance(value, "torch.nn", "Module")


def uses_cuda() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def dtype_of(tensor: Tensor) -> DType:
    """The wire has no other dtypes: the remaining ones travel as float32 or int64."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name in tuple(DType):
        return DType(name)
    if isinstance(tensor, np.ndarray):
        return DType.INT64 if np.can_cast(tensor.dtype, np.int64, "same_kind") else DType.FLOAT32
    return DType.FLOAT32 if tensor.dtype.is_floating_point else DType.INT64
