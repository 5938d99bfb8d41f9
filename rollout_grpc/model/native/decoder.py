"""Runs a Llama-style decoder layer as one kernel, in place of some forty operators."""

from collections.abc import Callable
from typing import Any

import torch

from rollout_grpc.model.attention import AttentionOptions, StepAttention
from rollout_grpc.model.native import abi
from rollout_grpc.model.native.attention import NativeAttention, describe_attention
from rollout_grpc.model.native.linear import describe_linear

# Layers whose forward pass is known to be the one in decoder.h. The start-up check confirms it.
_LAYERS = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}DecoderLayer"
    for name in ("Llama", "Qwen2", "Qwen3")
}


def can_fuse(layer: Any, dtype: torch.dtype) -> bool:
    return (
        f"{type(layer).__module__}.{type(layer).__name__}" in _LAYERS
        and layer.mlp.config.hidden_act == "silu"
        and all(p.dtype == dtype and p.is_contiguous() for p in layer.parameters())
    )


class FusedDecoder:
    """Stands in for `layer.forward`, and hands back to it the steps that `wanted` declines."""

    def __init__(self, layer: Any, wanted: Callable[[NativeAttention], bool]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._own_forward = layer.forward
        self._wanted = wanted
        self._linears = [getattr(attention, f"{name}_proj") for name in "qkvo"]
        self._linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        self._norms = [
            layer.input_layernorm,
            getattr(attention, "q_norm", None),
            getattr(attention, "k_norm", None),
            layer.post_attention_layernorm,
        ]
        self._parameters = list(layer.parameters())
        self._options = AttentionOptions(
            attention.scaling, getattr(attention, "sliding_window", None)
        )
        self._heads = attention.q_proj.out_features // attention.head_dim
        query, key, value, _, gate, up, _ = (linear.out_features for linear in self._linears)
        self._scratch_widths = (attention.q_proj.in_features, query, key, value, query, gate, up)
        self._addresses: list[int] = []
        self._description = abi.Decoder()

    def __call__(
        self, hidden: torch.Tensor, *args: Any, step_attention: StepAttention, **kwargs: Any
    ) -> torch.Tensor:
        step = step_attention
        if not (isinstance(step, NativeAttention) and self._wanted(step)) or step.hooked:
            output: torch.Tensor = self._own_forward(hidden, *args, step_attention=step, **kwargs)
            return output
        hidden = hidden.contiguous()
        cos, sin = (table.contiguous() for table in kwargs["position_embeddings"])
        rows = step.batch.rows
        scratch = hidden.new_empty(rows * sum(self._scratch_widths))
        buffers = [scratch.data_ptr()]
        for width in self._scratch_widths[:-1]:
            buffers.append(buffers[-1] + rows * width * scratch.itemsize)
        step.kernels.rollout_decoder(
            self._describe(*step.next_layer()),
            step.layout,
            abi.Activations(hidden.data_ptr(), cos.data_ptr(), sin.data_ptr(), *buffers),
            step.scratch.data_ptr(),
            step.threads,
        )
        return hidden

    def _describe(self, keys: torch.Tensor, values: torch.Tensor) -> abi.Decoder:
        # An update moves the weights. Looking every time means that no address can go stale.
        addresses = [tensor.data_ptr() for tensor in (keys, values, *self._parameters)]
        if addresses != self._addresses:
            self._description = abi.Decoder(
                *(describe_linear(linear.weight, linear.bias) for linear in self._linears),
                *(
                    abi.Norm(norm.weight.data_ptr(), norm.variance_epsilon) if norm else abi.Norm()
                    for norm in self._norms
                ),
                describe_attention(keys, values, self._heads, self._options),
            )
            self._addresses = addresses
        return self._description
