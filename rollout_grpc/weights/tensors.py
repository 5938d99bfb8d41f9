"""Tensors as plain bytes."""

import numpy as np
import torch
from numpy.typing import NDArray

from rollout_grpc.core.slices import Slice
from rollout_grpc.core.weights import DType

Bytes = NDArray[np.uint8]

_INFINITY = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.value)
    return found


def wire_dtype(dtype: torch.dtype) -> DType:
    """What a tensor travels and is digested as. Masks and small integers are upcast."""
    if dtype in _INFINITY:
        return DType(str(dtype).removeprefix("torch."))
    return DType.FLOAT32 if dtype.is_floating_point else DType.INT64


def bytes_of(tensor: torch.Tensor) -> Bytes:
    """A view of a contiguous tensor in host memory."""
    return tensor.view(-1).view(torch.uint8).numpy()


def sliced(tensor: torch.Tensor, part: Slice | None) -> torch.Tensor:
    return tensor[part.index] if part else tensor


def all_finite(data: Bytes, dtype: torch.dtype) -> bool:
    if dtype not in _INFINITY or not len(data):
        return True
    # Read as integers, infinities and NaNs lie above every finite number of their sign. So two
    # maxima find them, with no temporary array, and in bfloat16 too, which numpy lacks.
    size, infinity = dtype.itemsize, _INFINITY[dtype]
    sign = 1 << (8 * size - 1)
    return bool(
        data.view(f"i{size}").max() < infinity and data.view(f"u{size}").max() < sign + infinity
    )
