"""Puts the fastest routes for this machine into a model, and takes them out again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import nn
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import dtype_of
from rollout_grpc.ops.attention import CachedAttention
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cpu.attention import KernelAttention
from rollout_grpc.ops.cpu.build import KernelsUnavailableError, load_kernels
from rollout_grpc.ops.cpu.decoder import FusedDecoder, can_fuse
from rollout_grpc.ops.cpu.linear import kernel_linear
from rollout_grpc.ops.cpu.products import FEW_ROWS, RoutedLinear, fastest, torch_routes
from rollout_grpc.ops.kv_cache import KVCache
from rollout_grpc.ops.portable.attention import PortableAttention

_KERNELS = "C kernels"


@dataclass
class Tuning:
    """The defaults are the portable routes."""

    summary: str = "portable torch operators"
    attention: Callable[[FlatBatch, KVCache], CachedAttention] = PortableAttention
    batch_invariant: bool = False
    """A token's logits are the same bits in every batch."""
    _rerouted: list[nn.Module] = field(default_factory=list)

    def reroute(self, module: nn.Module, forward: Callable[..., object]) -> None:
        module.forward = forward
        self._rerouted.append(module)

    def undo(self) -> None:
        for module in self._rerouted:
            del module.forward


def tune(model: PreTrainedModel, *, deterministic: bool, flat: bool = True) -> Tuning:
    """Unless the model is for the `flat` runner, only its linear layers are rerouted."""
    tuning = Tuning()
    if model.device.type != "cpu":
        return tuning
    dtype = dtype_of(model)
    routes = torch_routes(dtype)
    try:
        kernels = load_kernels(dtype)
    except KernelsUnavailableError as reason:
        attention = f"portable attention (no C kernels: {reason})"
    else:
        routes = {_KERNELS: partial(kernel_linear, kernels, dtype)} | routes
        tuning.attention = partial(KernelAttention, kernels)
        attention = "C attention"

    linears = [module for module in model.modules() if type(module) is nn.Linear]
    few, many = (
        next(iter(routes)) if deterministic else fastest(routes, linears, rows) for rows in (8, 256)
    )
    for linear in linears:
        tuning.reroute(linear, RoutedLinear(linear, routes[few], routes[many]))

    products = few if few == many else f"{few} up to {FEW_ROWS} rows, then {many}"
    if not flat:
        tuning.summary = f"products by {products}"
        return tuning

    def wants_fusion(step: KernelAttention) -> bool:
        return (few if step.batch.rows <= FEW_ROWS else many) == _KERNELS

    decoder = model.get_decoder()
    fusable = _KERNELS in (few, many) and can_fuse(decoder, dtype)
    if fusable:
        tuning.reroute(decoder, FusedDecoder(decoder, wants_fusion))
    tuning.batch_invariant = fusable and few == many
    tuning.summary = f"products by {products}; {attention}" + ("; fused layers" if fusable else "")
    return tuning
