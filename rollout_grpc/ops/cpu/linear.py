"""A matrix product whose rows do not depend on their batch."""

import ctypes

import torch
from torch.nn import functional

from rollout_grpc.ops.cpu import abi


def kernel_linear(
    kernels: ctypes.CDLL,
    dtype: torch.dtype,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """`functional.linear`, by `kernels`, which were built for `dtype`."""
    if not fits(x, weight, dtype):
        return functional.linear(x, weight, bias)
    return multiply(kernels, describe_linear(weight, bias), x, dtype)


def fits(x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> bool:
    same = x.dtype == weight.dtype == dtype and x.shape[-1] == weight.shape[-1]
    return same and x.numel() > 0 and weight.is_contiguous()


def multiply(
    kernels: ctypes.CDLL, layer: abi.Linear, x: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The result's `dtype` is that of `x`, or float32."""
    x = x.contiguous()
    out = x.new_empty((*x.shape[:-1], layer.outputs), dtype=dtype)
    rows = x.numel() // x.shape[-1]
    interleaved = room_to_interleave(kernels, rows, x.shape[-1])
    addresses = x.data_ptr(), interleaved.data_ptr(), out.data_ptr()
    kernels.rollout_linear(layer, *addresses, rows, dtype != x.dtype, torch.get_num_threads())
    return out


def room_to_interleave(kernels: ctypes.CDLL, rows: int, inputs: int) -> torch.Tensor:
    """torch aligns it as the widest vector needs."""
    return torch.empty(kernels.rollout_interleaved_bytes(rows, inputs), dtype=torch.uint8)


def describe_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> abi.Linear:
    return abi.Linear(weight.data_ptr(), abi.address(bias), None, *weight.shape[-2:])
