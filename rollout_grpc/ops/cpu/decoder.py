"""Runs a stack of Llama-style decoder layers as one kernel, in place of forty operators each."""

import ctypes
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast

from rollout_grpc.ops.attention import AttentionOptions
from rollout_grpc.ops.cpu import abi
from rollout_grpc.ops.cpu.attention import KernelAttention, describe_attention
from rollout_grpc.ops.cpu.linear import describe_linear, room_to_interleave

# Decoders whose layers are known to be the one in decoder.h, and that do nothing between two of
# them. The start-up check confirms it.
_DECODERS = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}Model"
    for name in ("Llama", "Qwen2", "Qwen3")
}


def can_fuse(decoder: Any, dtype: torch.dtype) -> bool:
    known = f"{type(decoder).__module__}.{type(decoder).__name__}" in _DECODERS
    return known and all(_is_plain(layer, dtype) for layer in decoder.layers)


def _is_plain(layer: Any, dtype: torch.dtype) -> bool:
    """Not a layer that is sharded, or has anything else hooked into it."""
    return (
        layer.mlp.config.hidden_act == "silu"
        and not any(m._forward_hooks or m._forward_pre_hooks for m in layer.modules())
        and layer.mlp.up_proj.weight.shape[0] == layer.mlp.config.intermediate_size
        and all(
            type(p.data) is torch.Tensor and p.dtype == dtype and p.is_contiguous()
            for p in layer.parameters()
        )
    )


class FusedDecoder:
    """Stands in for `decoder.forward`, and leaves it the steps whose size `wanted` declines."""

    def __init__(self, decoder: Any, wanted: Callable[[int], bool]) -> None:
        self._decoder, self._own_forward, self._wanted = decoder, decoder.forward, wanted
        self._layers = layers = list(decoder.layers)
        self._parameters = [parameter for layer in layers for parameter in layer.parameters()]
        query, key, value, _, gate, up, _ = (part.out_features for part in _linears(layers[0]))
        width = layers[0].self_attn.q_proj.in_features
        self._scratch_widths = (width, query, key, value, query, gate, up)
        self._addresses: list[int] = []
        self._description: ctypes.Array[abi.Decoder] = (abi.Decoder * len(layers))()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step, decoder = kwargs.get("step_attention"), self._decoder
        if args or not isinstance(step, KernelAttention) or not self._wanted(step.batch.rows):
            return self._own_forward(*args, **kwargs)
        if (hidden := kwargs.get("inputs_embeds")) is None:
            hidden = decoder.embed_tokens(kwargs["input_ids"])
        hidden = self._run(hidden, step, *decoder.rotary_emb(hidden, kwargs["position_ids"]))
        return BaseModelOutputWithPast(last_hidden_state=decoder.norm(hidden))

    def _run(
        self, hidden: torch.Tensor, step: KernelAttention, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        hidden, cos, sin = hidden.contiguous(), cos.contiguous(), sin.contiguous()
        rows = step.batch.rows
        scratch = hidden.new_empty(rows * sum(self._scratch_widths))
        buffers = [scratch.data_ptr()]
        for width in self._scratch_widths[:-1]:
            buffers.append(buffers[-1] + rows * width * scratch.itemsize)
        interleaved = room_to_interleave(step.kernels, rows, max(self._scratch_widths))
        buffers.append(interleaved.data_ptr())
        self._describe([step.next_layer() for _ in self._layers])
        step.kernels.rollout_decoders(
            self._description,
            len(self._layers),
            step.layout,
            abi.Activations(hidden.data_ptr(), cos.data_ptr(), sin.data_ptr(), *buffers),
            step.scratch.data_ptr(),
            step.threads,
        )
        return hidden

    def _describe(self, caches: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        # An update moves the weights. Looking every time means that no address can go stale.
        addresses = [tensor.data_ptr() for tensor in chain(self._parameters, *caches)]
        if addresses != self._addresses:
            for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
                self._description[index] = _describe_layer(layer, *cache)
            self._addresses = addresses


def _linears(layer: Any) -> list[torch.nn.Linear]:
    attention = [getattr(layer.self_attn, f"{name}_proj") for name in "qkvo"]
    return [*attention, layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj]


def _describe_layer(layer: Any, keys: torch.Tensor, values: torch.Tensor) -> abi.Decoder:
    attention = layer.self_attn
    norms = (
        layer.input_layernorm,
        getattr(attention, "q_norm", None),
        getattr(attention, "k_norm", None),
        layer.post_attention_layernorm,
    )
    heads = attention.q_proj.out_features // attention.head_dim
    options = AttentionOptions(attention.scaling, getattr(attention, "sliding_window", None))
    return abi.Decoder(
        *(describe_linear(linear.weight, linear.bias) for linear in _linears(layer)),
        *(abi.Norm(n.weight.data_ptr(), n.variance_epsilon) if n else abi.Norm() for n in norms),
        describe_attention(keys, values, heads, options),
    )
