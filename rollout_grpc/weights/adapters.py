"""A LoRA adapter on its way in, and as it is described."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from transformers.pytorch_utils import Conv1D

from rollout_grpc.core.adapters import (
    MAX_ADAPTERS,
    MAX_RANK,
    MIN_ADAPTER_ROOM_BYTES,
    factor_name,
    split_factor_name,
    why_not_adaptable,
)
from rollout_grpc.core.catalog import first_few, quoted
from rollout_grpc.core.errors import InvalidRequestError, PreconditionError
from rollout_grpc.core.weights import AdapterSpec, DType, ServedTensor, TensorSpec
from rollout_grpc.weights.assembly import Assembly, declared_twice
from rollout_grpc.weights.base_staging import BaseStaging, MakeReceiver, no_tensors
from rollout_grpc.weights.memory import room_for
from rollout_grpc.weights.receivers import Receiver
from rollout_grpc.weights.store import WeightStore, digest_of
from rollout_grpc.weights.tensors import wire_dtype

# By module: A, B and the scale.
Factors = Mapping[str, tuple[torch.Tensor, torch.Tensor, float]]


class AdapterStaging(BaseStaging):
    """Each factor takes the dtype and the device of the weight that it adapts."""

    def __init__(self, store: WeightStore, spec: AdapterSpec, others: Mapping[str, int]) -> None:
        """`others` holds the sizes of the other adapters that are loaded."""
        super().__init__()
        if len(others) >= MAX_ADAPTERS:
            raise PreconditionError(
                f"The server holds {len(others)} adapters, which is its limit. Unload one."
            )
        self._store = store
        self._catalog = store.catalog()
        self._default_scale = spec.scale
        self._scales = {self._module(name): scale for name, scale in spec.module_scales.items()}
        self._limit = max(store.nbytes, MIN_ADAPTER_ROOM_BYTES)
        self._bytes = sum(others.values())
        self._factors: dict[str, dict[str, torch.Tensor]] = {}

    def finish(self) -> Factors:
        if not self._factors:
            raise no_tensors()
        missing = [
            factor_name(module, factor)
            for module in self._factors | self._scales
            for factor in "AB"
            if factor not in self._factors.get(module, ())
        ]
        if missing:
            raise InvalidRequestError(
                f"The adapter lacks {first_few(missing)}. Each of its modules needs both factors."
            )
        self._check_complete()
        with room_for("the adapter"):
            return {module: self._placed(module) for module in self._factors}

    def discard(self) -> None:
        super().discard()
        self._factors.clear()

    def _placed(self, module: str) -> tuple[torch.Tensor, torch.Tensor, float]:
        device = self._store.like(f"{module}.weight").device
        a, b = (self._factors[module][factor].to(device) for factor in "AB")
        return a, b, self._scales.get(module, self._default_scale)

    def _admit(self, spec: TensorSpec) -> MakeReceiver:
        if not (split := split_factor_name(spec.name)):
            raise InvalidRequestError(
                f"{quoted(spec.name)} is no LoRA factor. An adapter holds only "
                "<module>.lora_A.weight and <module>.lora_B.weight; send anything else merged."
            )
        module, factor = self._module(split[0]), split[1]
        pair = self._factors.setdefault(module, {})
        if factor in pair:
            raise declared_twice(spec)
        self._check_fit(spec, module, factor)
        dtype = self._store.like(f"{module}.weight").dtype
        self._bytes += spec.shape[0] * spec.shape[1] * dtype.itemsize
        if self._bytes > self._limit:
            raise PreconditionError(
                f"With {quoted(spec.name)}, the adapters would take {self._bytes:,} bytes, but may "
                f"take {self._limit:,}. Unload one, or lower the rank."
            )
        pair[factor] = torch.empty(spec.shape, dtype=dtype, device="meta")
        spare = partial(torch.empty, spec.shape, dtype=dtype)
        return partial(_receiver, Assembly(dtype, spare, partial(pair.__setitem__, factor)))

    def _module(self, name: str) -> str:
        """Its name in the served model."""
        self._catalog.check_known([f"{name}.weight"])
        weight = self._catalog.find(f"{name}.weight")
        if weight and weight.part_of and self._store.conversions[weight].only_renames:
            weight = self._store.entry(weight.part_of[0])
        if weight is None or weight.part_of:
            reason: str | None = "not a module of its own in the served model"
        else:
            module = weight.name.removesuffix(".weight")
            reason = why_not_adaptable(module)
            if not isinstance(self._store.model.get_submodule(module), torch.nn.Linear | Conv1D):
                reason = reason or "not a linear layer"
            elif sum(map(self._store.is_own_name, weight.names)) > 1:
                reason = reason or "tied to another module"
        if reason:
            raise InvalidRequestError(
                f"{quoted(name)} cannot be adapted, since it is {reason}. Send the adapter merged."
            )
        return module

    def _check_fit(self, spec: TensorSpec, module: str, factor: str) -> None:
        outputs, inputs = self._store.entry(f"{module}.weight").shape
        if isinstance(self._store.model.get_submodule(module), Conv1D):
            outputs, inputs = inputs, outputs
        pair = self._factors[module]
        if pair:
            rank = len(pair["A"]) if factor == "B" else pair["B"].shape[1]
        else:
            rank = spec.shape[0 if factor == "A" else -1] if spec.shape else 0
        wanted = (rank, inputs) if factor == "A" else (outputs, rank)
        if spec.shape != wanted:
            raise InvalidRequestError(
                f"{quoted(spec.name)} has shape {list(spec.shape)}, but at rank {rank} the served "
                f"module takes {list(wanted)}. Check that the adapter is for the served model."
            )
        if not 1 <= rank <= MAX_RANK:
            raise InvalidRequestError(
                f"{quoted(spec.name)} has rank {rank:,}, but may have 1 to {MAX_RANK:,}."
            )


def _receiver(factor: Assembly, spec: TensorSpec) -> Receiver:
    if spec.dtype is DType.INT64:
        raise InvalidRequestError(f"{quoted(spec.name)} is int64, but must be floating-point.")
    return factor.receiver(spec)


def adapter_spec(name: str, factors: Factors) -> AdapterSpec:
    return AdapterSpec.of(name, {module: scale for module, (_, _, scale) in factors.items()})


def factor_tensors(factors: Factors) -> Iterator[tuple[str, torch.Tensor]]:
    for module, (a, b, _) in factors.items():
        yield factor_name(module, "A"), a
        yield factor_name(module, "B"), b


def describe_factors(
    store: WeightStore, factors: Factors, *, digests: bool, checkpoint: bool
) -> tuple[ServedTensor, ...]:
    """With `checkpoint`, a factor also goes by its module's names in checkpoints."""
    names = {f"{module}.weight": store.entry(f"{module}.weight").names for module in factors}
    for part, conversion in store.conversions.items() if checkpoint else ():
        if conversion.only_renames and part.part_of[0] in names:
            names[part.part_of[0]] += part.names
    return tuple(
        ServedTensor(
            tuple(factor_name(n.removesuffix(".weight"), f) for n in names[f"{module}.weight"]),
            wire_dtype(tensor.dtype),
            tuple(tensor.shape),
            digest_of(tensor) if digests else "",
        )
        for module, (a, b, _) in factors.items()
        for f, tensor in (("A", a), ("B", b))
    )
