"""Faster forward passes for the parts of a model. Their modules keep their names and hooks."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from rollout_grpc.ops import parts
from rollout_grpc.ops.cuda import fused_kernels

Forwards = dict[nn.Module, Callable[..., Any]]
# So that each layer's columns of a stacked product begin at a multiple of 16 bytes.
_ALIGNED_WIDTH = 8


def norms(model: PreTrainedModel) -> Forwards:
    return {
        module: partial(_norm, module, module.forward, norm)
        for module in model.get_decoder().modules()
        if (norm := parts.rms_norm_of(module))
    }


def activations(model: PreTrainedModel) -> Forwards:
    return {
        module: partial(_gated_mlp, mlp)
        for module in model.get_decoder().modules()
        if (mlp := parts.gated_mlp_of(module))
    }


def rotary_embeddings(model: PreTrainedModel) -> Forwards:
    """The modules run their own code, in which one name means our function and not theirs."""
    forwards: Forwards = {}
    for module in model.get_decoder().modules():
        if rotary := parts.rotary_of(module):
            own = inspect.unwrap(type(module).forward)
            names = own.__globals__ | {parts.ROTARY_FUNCTION: partial(_rotate, rotary)}
            forward = FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
            forward.__kwdefaults__ = own.__kwdefaults__
            forwards[module] = MethodType(forward, module)
    return forwards


def float32_head(model: PreTrainedModel) -> Forwards:
    """bfloat16 would round a logit of 20 by up to 0.06, and its logprob with it."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.weight.dtype == torch.float32:
        return {}
    return {head: partial(_float32_linear, head)}


def stacked_projections(model: PreTrainedModel) -> Forwards:
    forwards: Forwards = {}
    for linears in parts.projections_of_one_input(model):
        alike = len({(linear.weight.dtype, linear.bias is None) for linear in linears}) == 1
        if alike and not any(linear.out_features % _ALIGNED_WIDTH for linear in linears):
            stack = Stack(linears)
            forwards |= {m: partial(stack.forward, index) for index, m in enumerate(linears)}
    return forwards


class Stack:
    """Linear layers that are given the same input. The first computes the product for them all.

    Their weights become views of one buffer. On CUDA an update is copied into the served tensors,
    and a sleep empties their storage in place, so the views stay.
    """

    def __init__(self, linears: list[nn.Linear]) -> None:
        self._linears, self._widths = linears, [linear.out_features for linear in linears]
        self._weight = _joined([linear.weight for linear in linears])
        self._bias = None if linears[0].bias is None else _joined([m.bias for m in linears])
        self._input: torch.Tensor | None = None
        self._outputs: tuple[torch.Tensor, ...] = ()

    def forward(self, index: int, x: torch.Tensor) -> torch.Tensor:
        if index == 0:
            self._input = x
            self._outputs = functional.linear(x, self._weight, self._bias).split(self._widths, -1)
        if x is not self._input:
            return functional.linear(x, self._linears[index].weight, self._linears[index].bias)
        out = self._outputs[index]
        if index == len(self._linears) - 1:
            self._input, self._outputs = None, ()
        return out


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    whole = torch.cat(tensors)
    for tensor, view in zip(tensors, whole.split([*map(len, tensors)]), strict=True):
        tensor.data = view
    return whole


def _norm(module: Any, own: Callable[..., Any], norm: parts.RmsNorm, x: torch.Tensor) -> Any:
    weight = module.weight
    if x.dtype != weight.dtype or x.shape[-1] != len(weight) or not x.numel():
        return own(x)
    return fused_kernels.rms_norm(x, weight, norm)


def _gated_mlp(mlp: parts.GatedMlp, x: torch.Tensor) -> Any:
    return mlp.down(fused_kernels.gated(mlp.gate(x), mlp.up(x), mlp.activation))


def _rotate(own: Callable[..., Any], *tensors: torch.Tensor, **options: Any) -> Any:
    if len(tensors) == 4 and not options and len({tensor.dtype for tensor in tensors}) == 1:
        query, key, cos, sin = tensors
        angles = (1, *query.shape[2:])
        if cos.shape == sin.shape == angles == (len(key), *key.shape[2:]) and len(query) == 1:
            return fused_kernels.rotate(query, key, cos, sin)
    return own(*tensors, **options)


def _float32_linear(linear: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if not x.numel():  # A chunk of a prompt that needs no logits.
        return functional.linear(x, linear.weight).float()
    out = torch.mm(x.flatten(0, -2), linear.weight.T, out_dtype=torch.float32)
    if linear.bias is not None:
        out += linear.bias
    return out.view(*x.shape[:-1], len(linear.weight))
