"""Puts the fastest operators for this processor into a model."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

import torch
from torch import nn
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import dtype_of, use_attention
from rollout_grpc.model.lora import Lora
from rollout_grpc.ops.attention import IMPLEMENTATION
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cpu.attention import KernelAttention
from rollout_grpc.ops.cpu.build import KernelsUnavailableError, load_kernels
from rollout_grpc.ops.cpu.decoder import FusedBlocks, FusedForward
from rollout_grpc.ops.cpu.experts import GroupedExperts, expert_weights
from rollout_grpc.ops.cpu.halves import Halves
from rollout_grpc.ops.cpu.linear import kernel_linear
from rollout_grpc.ops.cpu.lora import AdapterTables, StepAdapters
from rollout_grpc.ops.cpu.matmul import FEW_ROWS, Matmul, fastest, torch_matmuls
from rollout_grpc.ops.cpu.modules import KernelLinear, KernelNorm, Kernels, TunedLinear
from rollout_grpc.ops.cpu.recurrent import KernelRecurrence
from rollout_grpc.ops.exchanges import Exchange, OutputSum, is_sharded
from rollout_grpc.ops.kv_cache import KVCache
from rollout_grpc.ops.layers import Block, Form, Structure, structure_of
from rollout_grpc.ops.operators import Operators
from rollout_grpc.ops.parts import gated_mlp_of, joined_mlp_of, rms_norm_of
from rollout_grpc.ops.portable.attention import PortableAttention

_KERNELS = "C kernels"


class CpuOperators(Operators):
    """Unless the model's attention is `paged`, it stays the model's own."""

    def __init__(self, model: PreTrainedModel, *, deterministic: bool, paged: bool) -> None:
        dtype = dtype_of(model)
        matmuls = torch_matmuls(dtype)
        library = None
        try:
            library = load_kernels(dtype)
            matmuls = {_KERNELS: partial(kernel_linear, library, dtype)} | matmuls
            kind = "C attention"
        except KernelsUnavailableError as reason:
            kind = f"portable attention (no C kernels: {reason})"

        linears = {n: module for n, module in model.named_modules() if _is_bare_linear(module)}
        # Ranks must round alike, or they might route one token to different experts.
        fixed = deterministic or is_sharded(model)
        few, many = (
            next(iter(matmuls)) if fixed else fastest(matmuls, [*linears.values()], rows)
            for rows in (8, 256)
        )
        products = few if few == many else f"{few} up to {FEW_ROWS} rows, then {many}"
        summary = f"products by {products}; {kind}" if paged else f"products by {products}"
        super().__init__(
            model, KernelAttention(library) if library else PortableAttention(), summary
        )
        self._kernels: Kernels | None = None
        if library:
            self.recurrence = KernelRecurrence(library)
            others = [None if name == _KERNELS else matmuls[name] for name in (few, many)]
            self._install(model, library, (others[0], others[1]), paged=paged)
        else:
            for linear in linears.values():
                self.replace_forward(linear, TunedLinear(linear, matmuls[few], matmuls[many]))

    @contextmanager
    def step(self, batch: FlatBatch, cache: KVCache) -> Iterator[None]:
        if self._kernels and not self._kernels.matmul(batch.rows):
            self._kernels.halves.advance()
        with super().step(batch, cache):
            yield

    @contextmanager
    def adapted(
        self, rows: Mapping[Lora, torch.Tensor | slice], row_count: int | None = None
    ) -> Iterator[None]:
        if not (self._kernels and rows):
            with super().adapted(rows, row_count):
                yield
            return
        rest = {part: own for lora, own in rows.items() if (part := self._tables[lora].rest)}
        outer, self._kernels.adapters = (
            self._kernels.adapters,
            StepAdapters(self._tables, rows, row_count),
        )
        try:
            with super().adapted(rest, row_count):
                yield
        finally:
            self._kernels.adapters = outer

    def forget(self) -> None:
        if self._kernels:
            self._kernels.halves.forget()

    def release(self) -> None:
        if self._kernels:
            self._kernels.release()

    def _install(
        self,
        model: PreTrainedModel,
        library: ctypes.CDLL,
        matmuls: tuple[Matmul | None, Matmul | None],
        *,
        paged: bool,
    ) -> None:
        dtype, decoder, head = dtype_of(model), model.get_decoder(), model.get_output_embeddings()
        linears = {
            name: module
            for name, module in model.named_modules()
            if _is_bare_linear(module) and _has_plain_weights(module, dtype)
        }
        numbers = {name: number for number, name in enumerate(linears)}
        self._tables = AdapterTables(numbers)
        plain = [m for m in decoder.modules() if not all(matmuls) and _is_plain(m, dtype)]
        norms = {module: norm for module in plain if (norm := rms_norm_of(module))}
        mlps = {m: mlp for m in plain if (mlp := gated_mlp_of(m) or joined_mlp_of(m))}
        mlps = {m: mlp for m, mlp in mlps.items() if mlp.gate.in_features == mlp.down.out_features}
        experts = [module for module in plain if expert_weights(module)]
        structure = Structure([], [], False)
        if paged and plain:
            use_attention(model, IMPLEMENTATION)
            structure = structure_of(model, norms, mlps)

        read = {*decoder.modules(), head}
        weights: list[torch.Tensor] = [m.weight for m in linears.values() if m in read]
        weights += [weight for module in experts for weight in expert_weights(module)]
        by_module: dict[nn.Module, int] = {linears[name]: n for name, n in numbers.items()}
        self._kernels = kernels = Kernels(
            library, dtype, matmuls, by_module, Halves(library, weights)
        )

        def fuse(forms: list[Form], *, residual: bool = False, pair: bool = False) -> None:
            blocks = FusedBlocks(kernels, forms, norms, residual=residual)
            for index, form in enumerate(forms):
                self.replace_forward(form.module, FusedForward(blocks, form, index, pair=pair))

        stacks = [s for s in structure.stacks if {form.module for form in s} <= set(plain)]
        stacks = [] if is_sharded(model) else stacks  # Ranks exchange sums between the blocks.
        for stack in stacks:
            fuse(stack, residual=True)
        # The last norm is a single call, and seeded samples depend on how it rounds.
        done = {*decoder.children(), *(m for s in stacks for f in s for m in f.module.modules())}
        attention = [f for f in structure.attention if f.module in plain and f.module not in done]
        for form in attention:
            fuse([form], pair=True)
            done.update(form.module.modules())
        for module in mlps.keys() - done:
            fuse([Form(module, (Block(mlps[module]),))])
        for module in norms.keys() - done:
            self.replace_forward(module, KernelNorm(kernels, module, norms[module]))
        grouped = {m: g for m in experts if (g := GroupedExperts(kernels, m)).reproduces_module()}
        for module, forward in grouped.items():
            self.replace_forward(module, forward)
        for name, linear in linears.items():
            self.replace_forward(linear, KernelLinear(kernels, name, linear, head=linear is head))

        parts = {
            "layers": stacks,
            "attention": attention,
            "MLPs": mlps.keys() - done,
            "experts": grouped,
            "norms": norms.keys() - done,
        }
        if fused := [name for name, found in parts.items() if found]:
            self.summary += f"; fused {', '.join(fused)}"
        self.batch_invariant = (
            structure.complete and stacks == structure.stacks and not any(matmuls)
        )


def _is_bare_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    return type(module) is nn.Linear and "forward" not in vars(module)


def _is_plain(module: nn.Module, dtype: torch.dtype) -> bool:
    """Nothing is hooked into it that a kernel in its place would leave out."""
    return _has_plain_weights(module, dtype) and not any(
        "forward" in vars(m) or _has_other_hooks(m, Exchange if m is module else OutputSum)
        for m in module.modules()
    )


def _has_other_hooks(module: nn.Module, kind: type) -> bool:
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return not all(isinstance(hook, kind) for hook in hooks)


def _has_plain_weights(module: nn.Module, dtype: torch.dtype) -> bool:
    return all(
        type(p.data) is torch.Tensor and p.dtype == dtype and p.is_contiguous()
        for p in module.parameters()
    )
