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
    fits = x.dtype == weight.dtype == dtype and x.shape[-1] == weight.shape[1]
    if not (fits and x.numel() and weight.is_contiguous()):
        return functional.linear(x, weight, bias)
    x = x.contiguous()
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    rows = x.numel() // x.shape[-1]
    interleaved = room_to_interleave(kernels, rows, x.shape[-1])
    addresses = x.data_ptr(), interleaved.data_ptr(), out.data_ptr()
    kernels.rollout_linear(describe_linear(weight, bias), *addresses, rows, torch.get_num_threads())
    return out


def room_to_interleave(kernels: ctypes.CDLL, rows: int, inputs: int) -> torch.Tensor:
    """torch aligns it as the widest vector needs."""
    return torch.empty(kernels.rollout_interleaved_bytes(rows, inputs), dtype=torch.uint8)


def describe_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> abi.Linear:
    return abi.Linear(weight.data_ptr(), abi.address(bias), *weight.shape)
