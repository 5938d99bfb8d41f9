"""Puts the fastest operators for this processor into a model."""

from functools import partial

from torch import nn
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import dtype_of
from rollout_grpc.ops.attention import AttentionBackend
from rollout_grpc.ops.cpu.attention import KernelAttention
from rollout_grpc.ops.cpu.build import KernelsUnavailableError, load_kernels
from rollout_grpc.ops.cpu.decoder import FusedDecoder, can_fuse
from rollout_grpc.ops.cpu.linear import kernel_linear
from rollout_grpc.ops.cpu.matmul import FEW_ROWS, TunedLinear, fastest, torch_matmuls
from rollout_grpc.ops.cpu.recurrent import KernelRecurrence
from rollout_grpc.ops.operators import Operators
from rollout_grpc.ops.portable.attention import PortableAttention

_KERNELS = "C kernels"


class CpuOperators(Operators):
    """Unless the model's attention is `paged`, only its linear layers are replaced."""

    def __init__(self, model: PreTrainedModel, *, deterministic: bool, paged: bool) -> None:
        dtype = dtype_of(model)
        matmuls = torch_matmuls(dtype)
        attention: AttentionBackend
        try:
            kernels = load_kernels(dtype)
        except KernelsUnavailableError as reason:
            attention, kind = PortableAttention(), f"portable attention (no C kernels: {reason})"
        else:
            matmuls = {_KERNELS: partial(kernel_linear, kernels, dtype)} | matmuls
            attention, kind = KernelAttention(kernels), "C attention"

        linears = [module for module in model.modules() if type(module) is nn.Linear]
        self._few, self._many = few, many = [
            next(iter(matmuls)) if deterministic else fastest(matmuls, linears, rows)
            for rows in (8, 256)
        ]
        products = few if few == many else f"{few} up to {FEW_ROWS} rows, then {many}"
        super().__init__(model, attention, f"products by {products}")
        for linear in linears:
            self.replace_forward(linear, TunedLinear(linear, matmuls[few], matmuls[many]))
        if not paged:
            return
        self.summary += f"; {kind}"
        if isinstance(attention, KernelAttention):
            self.recurrence = KernelRecurrence(attention.kernels)
        decoder = model.get_decoder()
        if _KERNELS in (few, many) and can_fuse(decoder, dtype):
            self.replace_forward(decoder, FusedDecoder(decoder, self._wants_fusion))
            self.summary += "; fused layers"
            self.batch_invariant = few == many

    def _wants_fusion(self, rows: int) -> bool:
        return not self.hooked and (self._few if rows <= FEW_ROWS else self._many) == _KERNELS
