"""The stand-in for the forward pass of a block of experts."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from rollout_grpc.ops.cpu import abi
from rollout_grpc.ops.cpu.linear import describe_linear
from rollout_grpc.ops.cpu.modules import Kernels
from rollout_grpc.ops.parts import gate_of

_GATED_ALREADY = -1


def expert_weights(module: Any) -> list[torch.Tensor]:
    """Those of a block of experts that keeps to transformers' interface for them, or none."""
    if getattr(module, "is_transposed", True) or getattr(module, "has_post_expert_norm", False):
        return []
    weights = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    return [w for w in weights if w is not None] if getattr(module, "has_gate", False) else []


class GroupedExperts:
    """Makes each of the experts' two products in one call, over rows that are sorted by expert."""

    def __init__(self, kernels: Kernels, module: Any) -> None:
        self._kernels, self._module = kernels, module
        self._own: Callable[..., torch.Tensor] = module.forward
        activation = gate_of(module)
        self._kind = abi.KINDS[activation] if activation else _GATED_ALREADY

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) != 3 or kwargs or not self._takes(*args):
            return self._own(*args, **kwargs)
        return self._run(*args)

    def reproduces_module(self) -> bool:
        experts, width, _ = self._module.down_proj.shape
        generator = torch.Generator().manual_seed(0)
        x = torch.randn((3, width), generator=generator).to(self._kernels.dtype)
        chosen = torch.tensor([[0, experts - 1], [experts // 2, 0], [experts - 1, 0]])
        shares = torch.rand((3, 2), generator=generator).to(x.dtype)
        with suppress(Exception):  # Experts of another kind may raise anything on these.
            if self._module.gate_up_proj.shape[::2] != (experts, width):
                return False
            ours, own = self._run(x, chosen, shares), self._own(x, chosen, shares)
            error = (ours.float() - own.float()).norm() / own.float().norm()
            return ours.dtype == own.dtype and error < (1e-4 if x.itemsize == 4 else 0.03)
        return False

    def _takes(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> bool:
        return (
            chosen.ndim == 2
            and chosen.shape == shares.shape
            and x.shape == (len(chosen), self._module.down_proj.shape[1])
            and self._kernels.takes(x)
        )

    def _run(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        library, threads, choices = self._kernels.library, torch.get_num_threads(), chosen.numel()
        up, down = self._describe("gate_up_proj"), self._describe("down_proj")
        x, ids, floats = x.contiguous(), chosen.long().contiguous(), shares.float().contiguous()
        held = len(self._module.down_proj)
        routing = abi.Routing(*ids.shape, held, ids.data_ptr(), floats.data_ptr())
        room = self._kernels.room(
            library.rollout_routing_bytes(routing, max(up.inputs, down.inputs))
        )
        routing.room = room.data_ptr()

        inner = x.new_empty((choices, up.outputs))
        library.rollout_experts_up(up, routing, x.data_ptr(), inner.data_ptr(), threads)
        # Other ranks' experts have no share. Only the module knows what any other number means.
        if routing.held < choices and not getattr(self._module, "_is_expert_parallel", False):
            return self._own(x, chosen, shares)
        if self._kind == _GATED_ALREADY:
            inner = self._module._apply_gate(inner[: routing.held]).contiguous()
            if (inner.dtype, inner.shape) != (x.dtype, (routing.held, down.inputs)):
                raise ValueError(f"The experts' gate gives {inner.dtype} of {list(inner.shape)}.")
        results, out = x.new_empty((choices, down.outputs)), torch.empty_like(x)
        addresses = inner.data_ptr(), results.data_ptr(), out.data_ptr()
        library.rollout_experts_down(down, routing, self._kind, *addresses, threads)
        return out

    def _describe(self, name: str) -> abi.Linear:
        weight = getattr(self._module, name)
        layer = describe_linear(weight, getattr(self._module, f"{name}_bias", None))
        layer.halves = self._kernels.halves.addresses.get(weight)
        return layer
