"""Stand-ins for the forward passes of linear layers, norms and experts, and what they share."""

import ctypes
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rollout_grpc.model.lora import check_rows
from rollout_grpc.ops.cpu import abi
from rollout_grpc.ops.cpu.halves import Halves
from rollout_grpc.ops.cpu.linear import describe_linear, fits, multiply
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


def expert_weights(module: Any) -> list[torch.Tensor]:
    """Those of a block of experts that keeps to transformers' interface for them, or none."""
    if getattr(module, "is_transposed", True) or getattr(module, "has_post_expert_norm", False):
        return []
    weights = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    return [w for w in weights if w is not None] if getattr(module, "has_gate", False) else []


class GroupedExperts:
    """Sorts the rows by expert, and makes each of the experts' two products in one call."""

    def __init__(self, kernels: Kernels, module: Any) -> None:
        self._kernels, self._module = kernels, module
        self._own: Callable[..., torch.Tensor] = module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) != 3 or kwargs or args[0].ndim != 2 or not self._kernels.takes(args[0]):
            return self._own(*args, **kwargs)
        return self._run(*args)

    def reproduces_module(self) -> bool:
        experts, width, _ = self._module.down_proj.shape
        generator = torch.Generator().manual_seed(0)
        x = torch.randn((3, width), generator=generator).to(self._kernels.dtype)
        chosen = torch.tensor([[0, experts - 1], [experts // 2, 0], [experts - 1, 0]])
        shares = torch.rand((3, 2), generator=generator).to(x.dtype)
        with suppress(Exception):  # Experts of another kind may raise anything on these.
            ours, own = self._run(x, chosen, shares), self._own(x, chosen, shares)
            error = (ours.float() - own.float()).norm() / own.float().norm()
            return ours.dtype == own.dtype and error < (1e-4 if x.itemsize == 4 else 0.03)
        return False

    def _run(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        order = chosen.flatten().argsort(stable=True)
        held = len(self._module.down_proj)
        counts = chosen.flatten().bincount(minlength=held)
        if len(counts) > held:
            # Those of other ranks come last, and have no share.
            counts = counts[:held]
            order = order[: int(counts.sum())]
            if not (len(order) and getattr(self._module, "_is_expert_parallel", False)):
                return self._own(x, chosen, shares)
        in_order = torch.arange(len(order))
        gated = self._module._apply_gate(
            self._product("gate_up_proj", x, order // chosen.shape[1], counts)
        )
        results = self._product("down_proj", gated, in_order, counts)
        places = order.new_zeros(chosen.numel()).index_copy_(0, order, in_order).view(chosen.shape)
        return functional.embedding_bag(
            places, results.float(), mode="sum", per_sample_weights=shares.float()
        ).to(x.dtype)

    def _product(
        self, name: str, x: torch.Tensor, sources: torch.Tensor, counts: torch.Tensor
    ) -> torch.Tensor:
        kernels, weight, x = self._kernels, getattr(self._module, name), x.contiguous()
        if not fits(x, weight, kernels.dtype):
            raise ValueError(f"The experts' {name} does not take {x.dtype} of {list(x.shape)}.")
        layer = describe_linear(weight, getattr(self._module, f"{name}_bias", None))
        layer.halves = kernels.halves.addresses.get(weight)
        padded = len(sources) + (abi.MAX_GROUP - 1) * min(len(counts), len(sources))
        room = kernels.room(kernels.library.rollout_interleaved_bytes(padded, layer.inputs))
        out = x.new_empty((len(sources), layer.outputs))
        kernels.library.rollout_grouped_linear(
            layer,
            counts.data_ptr(),
            len(counts),
            *(tensor.data_ptr() for tensor in (x, sources, room, out)),
            torch.get_num_threads(),
        )
        return out
