"""The layers of bitsandbytes, as the plain layers that they compute like."""

import copy
import sys
from typing import Any, cast

import torch

from rollout_client.weights.sharding import gathered
from rollout_client.weights.tensors import is_instance


def is_4bit(module: object) -> bool:
    return is_instance(module, "bitsandbytes.nn", "Linear4bit")


def is_quantized(module: object) -> bool:
    return is_4bit(module) or is_instance(module, "bitsandbytes.nn", "Linear8bitLt")


def dequantized(layer: Any) -> torch.nn.Linear:
    """Shares no memory with `layer`."""
    plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.weight = torch.nn.Parameter(_weight(layer), requires_grad=False)
    if layer.bias is not None:
        plain.bias = torch.nn.Parameter(gathered(layer.bias).detach().clone(), requires_grad=False)
    return plain


def _weight(layer: Any) -> torch.Tensor:
    functional: Any = sys.modules["bitsandbytes"].functional
    weight: torch.Tensor = gathered(layer.weight).data
    if weight.shape == (layer.out_features, layer.in_features) and weight.is_floating_point():
        return weight.clone()  # It is quantised only once it moves to a device.
    if not is_4bit(layer):
        scales = layer.weight.SCB if layer.state.SCB is None else layer.state.SCB
        return cast(torch.Tensor, functional.int8_vectorwise_dequant(weight, scales))
    # FSDP replaces the parameter, and then only the layer still has the state.
    state = copy.copy(getattr(layer.weight, "quant_state", None) or layer.quant_state)
    if getattr(state, "packing_format_for_cpu", False):
        # Inference on a CPU with AVX-512 has rearranged both the weight and its scales.
        state.absmax, state.original_nested = state.absmax.T.flatten().float(), False
        weight, state = functional._convert_weight_packed_for_cpu_inverse(weight, state)
    return cast(torch.Tensor, functional.dequantize_4bit(weight, state))
