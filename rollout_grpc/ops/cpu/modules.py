"""Stand-ins for the forward passes of linear layers and norms, and what all stand-ins share."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rollout_grpc.model.lora import check_rows
from rollout_grpc.ops.cpu import abi
from rollout_grpc.ops.cpu.halves import Halves
from rollout_grpc.ops.cpu.linear import fits, multiply
from rollout_grpc.ops.cpu.lora import StepAdapters
from rollout_grpc.ops.cpu.matmul import FEW_ROWS, Matmul
from rollout_grpc.ops.parts import RmsNorm

_KEPT_ROOM_BYTES = 256 << 20


class Kernels:
    """The library, as one model uses it. A matmul of `None` is the library's own."""

    def __init__(
        self,
        library: ctypes.CDLL,
        dtype: torch.dtype,
        matmuls: tuple[Matmul | None, Matmul | None],
        numbers: Mapping[nn.Module, int],
        halves: Halves,
    ) -> None:
        self.library, self.dtype, self.halves = library, dtype, halves
        self._matmuls, self._numbers = matmuls, numbers
        self.adapters: StepAdapters | None = None
        self._room = torch.empty(0, dtype=torch.uint8)

    def matmul(self, rows: int) -> Matmul | None:
        return self._matmuls[rows > FEW_ROWS]

    def takes(self, x: torch.Tensor) -> bool:
        """Where another matmul is faster, the parts around the products are the model's own too."""
        return x.dtype == self.dtype and x.numel() > 0 and not self.matmul(rows_of(x))

    def describe(self, linear: nn.Linear, start: int = 0, stop: int | None = None) -> abi.Linear:
        weight, bias = linear.weight, linear.bias
        outputs, inputs = weight.shape
        halves = self.halves.addresses.get(weight)
        return abi.Linear(
            weight.data_ptr() + start * inputs * weight.itemsize,
            None if bias is None else bias.data_ptr() + start * bias.itemsize,
            halves and halves + start * inputs * 2,
            (stop or outputs) - start,
            inputs,
            self._numbers[linear],
            start,
        )

    def room(self, size: int) -> torch.Tensor:
        """Scratch memory for one call. It is kept, since fresh pages are slow."""
        room = self._room if size <= len(self._room) else torch.empty(size, dtype=torch.uint8)
        if size <= _KEPT_ROOM_BYTES:
            self._room = room
        return room

    def release(self) -> None:
        self.halves.release()
        self._room = torch.empty(0, dtype=torch.uint8)


def rows_of(x: torch.Tensor) -> int:
    return x.shape[:-1].numel()


class TunedLinear:
    """For a linear layer with no kernels."""

    def __init__(self, layer: nn.Linear, few: Matmul, many: Matmul) -> None:
        self._layer, self._few, self._many = layer, few, many

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        matmul = self._few if rows_of(x) <= FEW_ROWS else self._many
        return matmul(x, self._layer.weight, self._layer.bias)


class KernelLinear:
    """With its adapters. The model's `head` takes none, and always gives float32."""

    def __init__(self, kernels: Kernels, name: str, layer: nn.Linear, *, head: bool) -> None:
        self._kernels, self._name, self._layer = kernels, name, layer
        self._dtype = torch.float32 if head else kernels.dtype

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        kernels, layer, rows = self._kernels, self._layer, rows_of(x)
        if not fits(x, layer.weight, kernels.dtype):
            return functional.linear(x, layer.weight, layer.bias)
        x, described = x.contiguous(), kernels.describe(layer)
        if self._dtype == x.dtype and (matmul := kernels.matmul(rows)):
            out = matmul(x, layer.weight, layer.bias).contiguous()
        else:
            out = multiply(kernels.library, described, x, self._dtype)
        if (adapters := kernels.adapters) and adapters.adapts(self._name):
            check_rows(self._name, rows, adapters.row_count)
            addresses = x.data_ptr(), out.data_ptr()
            threads = torch.get_num_threads()
            kernels.library.rollout_adapt(adapters.describe(rows), described, *addresses, threads)
        return out


class KernelNorm:
    def __init__(self, kernels: Kernels, module: Any, norm: RmsNorm) -> None:
        self._kernels, self._module, self._own, self._norm = kernels, module, module.forward, norm

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weight = self._module.weight
        if len(args) != 1 or not self._kernels.takes(x := args[0]) or x.shape[-1] != len(weight):
            return self._own(*args, **kwargs)
        x = x.contiguous()
        out = torch.empty_like(x)
        self._kernels.library.rollout_norm(
            describe_norm(weight, self._norm),
            x.data_ptr(),
            out.data_ptr(),
            rows_of(x),
            torch.get_num_threads(),
        )
        return out


def describe_norm(weight: torch.Tensor, norm: RmsNorm) -> abi.Norm:
    return abi.Norm(weight.data_ptr(), len(weight), norm.eps, norm.offset)
