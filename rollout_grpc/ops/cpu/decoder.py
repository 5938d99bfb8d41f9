"""Runs an MLP, attention or a stack of whole layers as one kernel, in place of many operators."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from rollout_grpc.ops.cpu import abi
from rollout_grpc.ops.cpu.attention import KernelAttention
from rollout_grpc.ops.cpu.modules import Kernels, describe_norm, rows_of
from rollout_grpc.ops.exchanges import output_sum
from rollout_grpc.ops.layers import Block, Form, SelfAttention, arguments_of
from rollout_grpc.ops.parts import GatedMlp, RmsNorm

Angles = tuple[torch.Tensor, torch.Tensor] | None


class FusedBlocks:
    """The blocks of `forms`, one after another."""

    def __init__(
        self,
        kernels: Kernels,
        forms: Sequence[Form],
        norms: Mapping[nn.Module, RmsNorm],
        *,
        residual: bool,
    ) -> None:
        self._kernels, self._norms, self._residual = kernels, norms, residual
        self._blocks = [block for form in forms for block in form.blocks]
        self._attending = [
            index
            for index, form in enumerate(forms)
            for block in form.blocks
            if isinstance(block.inner, SelfAttention)
        ]
        self._parameters = [parameter for form in forms for parameter in form.module.parameters()]
        last = self._blocks[-1].inner
        self._sum = output_sum(last.down if isinstance(last, GatedMlp) else last.output)
        self._addresses: list[int] = []
        self._halves: object = None
        self._describe()
        self._width = self._description[0].output.outputs
        self._widest = max(
            max(linear.inputs, linear.outputs)
            for block in self._description
            for linear in (*block.inputs, block.output)
        )
        self.angles: list[Angles] = [None] * len(forms)
        """What each of the modules was given in this step."""

    def takes(self, hidden: torch.Tensor, step: object) -> bool:
        adapters = self._kernels.adapters
        return (
            self._kernels.takes(hidden)
            and hidden.shape[-1] == self._width
            and (not adapters or adapters.row_count in (None, rows_of(hidden)))
            and (
                not self._attending
                or (isinstance(step, KernelAttention) and step.batch.rows == rows_of(hidden))
            )
        )

    def run(self, hidden: torch.Tensor, step: Any) -> torch.Tensor:
        kernels, rows = self._kernels, rows_of(hidden)
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        self._describe()
        given = {id(pair): pair for pair in self.angles if pair}
        floats = {key: [t.float().contiguous() for t in pair] for key, pair in given.items()}
        tables: list[int | None] = []
        for index in self._attending:
            angles = floats.get(id(self.angles[index]), (None, None))
            tables += map(abi.address, (*step.next_layer(), *angles))
        room = kernels.room(kernels.library.rollout_activation_bytes(rows, self._widest))
        kernels.library.rollout_blocks(
            self._description,
            len(self._blocks),
            (ctypes.c_void_p * len(tables))(*tables),
            *((step.layout, step.scratch.data_ptr()) if tables else (None, None)),
            kernels.adapters and kernels.adapters.describe(rows),
            hidden.data_ptr(),
            room.data_ptr(),
            rows,
            self._widest,
            step.threads if tables else torch.get_num_threads(),
        )
        return self._sum.of(hidden) if self._sum else hidden

    def _describe(self) -> None:
        # An update moves the weights. Looking every time means that no address can go stale.
        addresses = [parameter.data_ptr() for parameter in self._parameters]
        halves = self._kernels.halves.addresses
        if addresses != self._addresses or halves is not self._halves:
            blocks = map(self._describe_block, self._blocks)
            self._description = (abi.Block * len(self._blocks))(*blocks)
            self._addresses, self._halves = addresses, halves

    def _describe_block(self, block: Block) -> abi.Block:
        describe, inner = self._kernels.describe, block.inner
        out = abi.Block(residual=self._residual)
        out.before, out.after = map(self._describe_norm, (block.before, block.after))
        if isinstance(inner, GatedMlp):
            size = inner.down.in_features
            start = size if inner.up is inner.gate else 0
            out.kind, out.output = abi.KINDS[inner.activation], describe(inner.down)
            out.inputs[:2] = describe(inner.gate, 0, size), describe(inner.up, start, start + size)
            return out
        out.kind, out.output = abi.KINDS["attention"], describe(inner.output)
        out.inputs[:] = [describe(*projection) for projection in inner.projections]
        out.query_norm, out.key_norm = map(self._describe_norm, inner.norms)
        out.rotary = abi.Rotary(*inner.rotary or ())
        size, options = out.inputs[0].outputs // inner.heads, inner.options
        sizes = inner.heads, out.inputs[1].outputs // size, size, size, options.window or 0
        sinks = abi.address(options.sinks)
        out.attention = abi.Attention(
            None, None, sinks, *sizes, options.scale, options.softcap or 0
        )
        return out

    def _describe_norm(self, module: Any) -> abi.Norm:
        return abi.Norm() if module is None else describe_norm(module.weight, self._norms[module])


class FusedForward:
    """Stands in for the forward pass of the module at `index` among those of `blocks`.

    All but the last hand their input on, and the last runs the blocks of them all.
    """

    def __init__(
        self, blocks: FusedBlocks, form: Form, index: int = 0, *, pair: bool = False
    ) -> None:
        self._blocks, self._form, self._index, self._pair = blocks, form, index, pair
        self._own, self._last = form.module.forward, index == len(blocks.angles) - 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        blocks, form, arguments = self._blocks, self._form, arguments_of(args, kwargs)
        hidden, step = arguments.get(form.hidden), kwargs.get("step_attention")
        if hidden is None or not blocks.takes(hidden, step):
            return self._own(*args, **kwargs)
        if form.angles is not None:
            blocks.angles[self._index] = arguments[form.angles]
        if self._last:
            hidden = blocks.run(hidden, step)
        return (hidden, None) if self._pair else hidden
