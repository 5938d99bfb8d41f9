"""A module's tensors as a server holds them: whole, unquantised, and with no adapter layers."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch

from rollout_client.weights.adapters import is_tuner
from rollout_client.weights.quantized import dequantized, is_quantized
from rollout_client.weights.sharding import gathered, has_flat_shards, is_fsdp1, reshard, summoned
from rollout_client.weights.tensors import is_instance
from rollout_grpc.core.catalog import quoted, unwrap
from rollout_grpc.core.errors import InvalidRequestError


class ModuleTensors(Iterator[tuple[str, torch.Tensor]]):
    """With any PEFT adapters merged in, or else left out. The module itself is never changed.

    A sharded module's tensors are gathered as they are pulled, in the order of its state dict, so
    every rank must pull them all.
    """

    def __init__(self, module: torch.nn.Module, *, merge: bool = True) -> None:
        reshard(module)
        self._module = module
        self.has_flat_shards = has_flat_shards(module)
        self.tied_to: dict[str, str] = {}
        """For each name so far that stands for the same tensor as an earlier one, that name."""
        self.gather = gathered
        self._merge = merge
        self._first_names: dict[int, tuple[str, torch.Tensor]] = {}
        self._pairs = self._read(module, "")

    def __next__(self) -> tuple[str, torch.Tensor]:
        return next(self._pairs)

    def originals(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The module's parameters and persistent buffers, as this rank holds them."""
        for name, module in self._module.named_modules(remove_duplicate=False):
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    yield f"{name}.{key}".lstrip("."), tensor

    def total_bytes(self) -> int | None:
        """None where what this rank holds says little about what is sent."""
        if self.has_flat_shards or any(map(is_quantized, self._module.modules())):
            return None
        return sum(tensor.nbytes for _, tensor in self.originals())

    def _read(self, module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
        if is_fsdp1(module):
            with summoned(module):
                # FSDP frees this memory afterwards, and cannot once numpy has had a view of it.
                yield from ((name, t.clone()) for name, t in self._read(module.module, prefix))
        elif is_instance(module, "peft.tuners.tuners_utils", "BaseTuner"):
            # Beside the model it holds what its layers share, such as VeRA's projections.
            yield from self._read(module.model, f"{prefix}model.")
        elif _is_replaced(module):
            yield from self._plain(module, prefix).state_dict(prefix=prefix).items()
        elif any(is_fsdp1(inner) or _is_replaced(inner) for inner in module.modules()):
            yield from self._gather(_own_tensors(module, prefix))
            for name, child in module._modules.items():
                if child is not None:
                    yield from self._read(child, f"{prefix}{name}.")
        else:
            yield from self._gather(module.state_dict(prefix=prefix, keep_vars=True))

    def _gather(self, tensors: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors.items():
            # The tensor is kept, so that no other one can come to have its id.
            first, _ = self._first_names.setdefault(id(tensor), (name, tensor))
            if first != name:
                self.tied_to[name] = first
            whole = self.gather(tensor)
            yield name, whole.detach() if isinstance(whole, torch.Tensor) else whole

    def _plain(self, layer: Any, prefix: str) -> torch.nn.Module:
        """Works on a copy: merging in place and undoing it would round the base weights."""
        try:
            with torch.no_grad():
                return _without_adapters(whole_copy(layer), self._merge)
        except (NotImplementedError, RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                raise
            raise InvalidRequestError(
                f"{quoted(unwrap(prefix).rstrip('.'))} cannot be made into plain weights: {error}"
            ) from error


def whole_copy(module: Any) -> Any:
    """A copy with whole, unquantised tensors of its own, and without gradients or hooks."""
    if is_fsdp1(module):
        with summoned(module):
            return whole_copy(module.module)
    if is_quantized(module):
        return dequantized(module)
    twin: Any = object.__new__(_unquantized_class(type(module)))
    state = vars(twin)
    for name, value in vars(module).items():
        state[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    state.update(vars(torch.nn.Module()))
    state.pop("quantization_backend", None)
    state["_non_persistent_buffers_set"] = set(module._non_persistent_buffers_set)
    for name, parameter in module._parameters.items():
        twin._parameters[name] = (
            None if parameter is None else torch.nn.Parameter(_cloned(parameter), False)
        )
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else _cloned(buffer)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else whole_copy(child)
    return twin


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    return gathered(tensor).detach().clone()


def _unquantized_class(kind: type) -> type:
    """PEFT's layers for bitsandbytes would quantise what they merge, and so round the adapter."""
    for base in kind.__mro__:
        method, _, home = base.__module__.rpartition(".")
        if method.startswith("peft.") and home == "bnb":
            plain: type = sys.modules[f"{method}.layer"].Linear
            return plain
    return kind


def _without_adapters(layer: Any, merge: bool) -> torch.nn.Module:
    if _is_trained_copy(layer):
        if merge and layer.active_adapters and not layer.disable_adapters:
            layer = layer.unload_and_optionally_merge_module(True, False, None)
        else:
            layer = layer.original_module
    while is_tuner(layer):
        wanted = merge and not layer.disable_adapters
        if wanted and not layer.merged:
            layer.merge()
        elif layer.merged and not wanted:
            layer.unmerge()
        layer = layer.base_layer
    plain: torch.nn.Module = layer
    return plain


def _own_tensors(module: torch.nn.Module, prefix: str) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    module._save_to_state_dict(tensors, prefix, keep_vars=True)
    return tensors


def _is_replaced(module: torch.nn.Module) -> bool:
    return is_tuner(module) or _is_trained_copy(module) or is_quantized(module)


def _is_trained_copy(module: torch.nn.Module) -> bool:
    return is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def lora_factors(model: torch.nn.Module, adapter: str) -> dict[tuple[str, str], torch.Tensor]:
    """Whole copies, by module and factor."""
    return {
        (unwrap(name), factor): whole_copy(getattr(layer, f"lora_{factor}")[adapter]).weight
        for name, layer in _tuners(model, "")
        if adapter in layer.r
        for factor in "AB"
    }


def _tuners(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each while the FSDP1 units around it are summoned."""
    if is_fsdp1(module):
        with summoned(module):
            yield from _tuners(module.module, name)
    elif is_tuner(module):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from _tuners(child, f"{name}.{child_name}".lstrip("."))
