"""A module's tensors, with any PEFT adapters merged in."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from rollout_client.weights.adapters import is_peft
from rollout_grpc.core.catalog import unwrap


def module_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    adapted = dict(_adapted_layers(module, ""))
    prefixes = tuple(f"{unwrap(name)}." for name in adapted)
    state = module.state_dict()
    for name, tensor in state.items():
        if not unwrap(name).startswith(prefixes):
            yield name, tensor
    for prefix, layer in adapted.items():
        for name, tensor in _merged(layer).state_dict().items():
            yield f"{prefix}.{name}", tensor


def _adapted_layers(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, child in module.named_children():
        if _is_tuner(child) or _is_trained_copy(child):
            yield prefix + name, child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _merged(layer: Any) -> torch.nn.Module:
    """Merges a copy of one layer: merging in place and undoing it would round the base weights."""
    layer = copy.deepcopy(layer)
    with torch.no_grad():
        if _is_trained_copy(layer):
            if layer.disable_adapters or not layer.active_adapters:
                layer = layer.original_module
            else:
                layer = layer.unload_and_optionally_merge_module(True, False, None)
        while _is_tuner(layer):
            if layer.disable_adapters and layer.merged:
                layer.unmerge()
            elif not layer.disable_adapters and not layer.merged:
                layer.merge()
            layer = layer.base_layer
    plain: torch.nn.Module = layer
    return plain


def _is_tuner(module: torch.nn.Module) -> bool:
    return is_peft(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _is_trained_copy(module: torch.nn.Module) -> bool:
    return is_peft(module, "peft.utils.other", "AuxiliaryTrainingWrapper")
