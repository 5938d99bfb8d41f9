"""A trainer's LoRA, taken out of a PEFT model or folder, and whether it can travel by itself."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rollout_client.weights.options import WeightSource
from rollout_client.weights.tensors import is_instance, is_module
from rollout_grpc.core.adapters import factor_name, why_not_adaptable
from rollout_grpc.core.catalog import first_few, quoted, unwrap
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.peft_folders import (
    TENSOR_FILE,
    read_scales,
    why_base_differs,
    why_not_plain,
)
from rollout_grpc.core.weights import AdapterSpec

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """An adapter that adds `scales[module] * B @ A @ x` to the output of each of its modules.

    `tensors` holds `<module>.lora_A.weight` and `<module>.lora_B.weight`, in any order.
    They are tensors or arrays.
    """

    tensors: Iterable[tuple[str, Any]]
    scales: Mapping[str, float]

    @classmethod
    def of(cls, model: "torch.nn.Module", peft_adapter: str | None = None) -> Self:
        """The PEFT model's adapter of this name, or else its active one.

        Nothing is copied, except under FSDP1 and ZeRO-3, where every rank must call this.
        """
        # These import torch, which a client that only samples never needs.
        from rollout_client.weights.modules import lora_factors
        from rollout_client.weights.sharding import has_flat_shards, reshard

        if reason := why_not_adapter(model, peft_adapter):
            raise InvalidRequestError(f"The model cannot be served as an adapter, since {reason}.")
        name = peft_adapter or _active(model)[0]
        layers = _layers(model, name)
        if has_flat_shards(model):
            factors = lora_factors(model, name)
        else:
            reshard(model)
            factors = {
                (module, factor): getattr(layer, f"lora_{factor}")[name].weight
                for module, layer in layers.items()
                for factor in "AB"
            }
        tensors = [(factor_name(*key), tensor) for key, tensor in factors.items()]
        return cls(tensors, {module: layer.scaling[name] for module, layer in layers.items()})


def why_not_adapter(model: "torch.nn.Module", peft_adapter: str | None = None) -> str | None:
    """Why a PEFT model's adapter, by default its active one, can only be served merged.

    None means that it can be served as an adapter. No server is asked, and no tensor is read.
    """
    configs = peft_configs(model)
    names = [peft_adapter] if peft_adapter else _active(model) or list(configs)
    if not configs:
        return "it is no PEFT model"
    if len(names) > 1:
        return f"several of its adapters are active, {first_few(names)}"
    if names[0] not in configs:
        return f"it has no adapter {quoted(names[0])}, only {first_few(list(configs))}"
    reasons = [why_not_plain(vars(configs[names[0]]))]
    reasons += [why_base_differs(vars(config)) for config in configs.values()]
    if not any(reasons):
        reasons += [_why_not_layer(*item) for item in _layers(model, names[0]).items()]
        trained = (n for n, p in model.named_parameters() if p.requires_grad and "lora_" not in n)
        reasons += [f"it also trains {quoted(unwrap(name))}" for name in trained]
    return next(filter(None, reasons), None)


@dataclass(frozen=True, slots=True)
class Form:
    """How a source travels: as this `adapter`, or else as the model's own weights."""

    tensors: WeightSource
    adapter: AdapterSpec | None = None
    why_merged: str | None = None


def choose_form(source: WeightSource, adapter: str | None) -> Form:
    if adapter is None or adapter == "":
        if isinstance(source, LoraWeights):
            raise InvalidRequestError("Give the name to serve these LoraWeights under, as adapter.")
        return Form(source)
    AdapterSpec(adapter, 1.0)  # A bad name is refused on every route.
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        return Form(folder / TENSOR_FILE, AdapterSpec.of(adapter, read_scales(folder)))
    if is_module(source) and (configs := peft_configs(source)):
        chosen = adapter if adapter in configs else None
        # Merging takes the active adapters, so it cannot stand in for another.
        mergeable = chosen is None or _active(source) == [chosen]
        if mergeable and (reason := why_not_adapter(source, chosen)):
            return Form(source, why_merged=reason)
        source = LoraWeights.of(source, chosen)
    if not isinstance(source, LoraWeights):
        raise InvalidRequestError(
            f"An adapter comes from a PEFT model, its folder or LoraWeights, but the source is "
            f"{type(source).__name__}. Leave adapter unset to replace the model's own weights."
        )
    spec, tensors = AdapterSpec.of(adapter, source.scales), _with_scales(source)
    # Tensors that all exist already are watched for changes from the start.
    return Form(list(tensors) if type(source.tensors) in (dict, list, tuple) else tensors, spec)


def is_tuner(module: object) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _with_scales(lora: LoraWeights) -> Iterable[tuple[str, Any]]:
    """On the wire one scale is the default, which would hide that a module has none."""
    expected = {unwrap(factor_name(module, factor)) for module in lora.scales for factor in "AB"}
    pairs = lora.tensors.items() if isinstance(lora.tensors, Mapping) else lora.tensors
    given = set()
    for name, tensor in pairs:
        if unwrap(name) not in expected:
            raise InvalidRequestError(f"{quoted(name)} is no factor of a module that has a scale.")
        given.add(unwrap(name))
        yield name, tensor
    if missing := sorted(expected - given):
        raise InvalidRequestError(f"The adapter lacks {first_few(missing)}, but has their scales.")


def peft_configs(model: "torch.nn.Module") -> Mapping[str, Any]:
    found = (getattr(module, "peft_config", None) for module in model.modules())
    return next(filter(None, found), {})


def _tuners(model: "torch.nn.Module") -> dict[str, Any]:
    return {unwrap(name): module for name, module in model.named_modules() if is_tuner(module)}


def _active(model: "torch.nn.Module") -> list[str]:
    layers = _tuners(model).values()
    return list(dict.fromkeys(name for layer in layers for name in layer.active_adapters))


def _layers(model: "torch.nn.Module", name: str) -> dict[str, Any]:
    tuners = _tuners(model).items()
    return {module: layer for module, layer in tuners if name in getattr(layer, "r", ())}


def _why_not_layer(module: str, layer: Any) -> str | None:
    reason = why_not_adaptable(module)
    # A quantised layer has a class of its own, and is a linear layer to the server.
    if "Linear" not in type(layer).__name__:
        reason = "not a linear layer"
    return reason and f"it adapts {quoted(module)}, which is {reason}"
