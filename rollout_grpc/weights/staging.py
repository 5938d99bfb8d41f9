"""An update, gathered beside the served weights until it is known to be whole and sound."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from rollout_grpc.core.catalog import check_fit, first_few, quoted
from rollout_grpc.core.errors import InvalidRequestError, PreconditionError
from rollout_grpc.core.weights import ServedTensor, TensorSpec
from rollout_grpc.weights.assembly import Assembly, declared_twice
from rollout_grpc.weights.base_staging import BaseStaging, MakeReceiver, no_tensors
from rollout_grpc.weights.conversions import Conversion
from rollout_grpc.weights.receivers import Receiver, TiedReceiver
from rollout_grpc.weights.store import WeightStore, digest_of
from rollout_grpc.weights.tensors import sliced

_NEEDS_EVERYTHING = "The server holds no usable weights, so it needs all of them, sent whole."


@dataclass
class _Parts:
    """Those of one conversion. They are held only until the last of them has come."""

    declared: set[str] = field(default_factory=set)
    complete: dict[str, torch.Tensor] = field(default_factory=dict)


class Staging(BaseStaging):
    """Writes only to the store's spares, and only once there are chunks."""

    def __init__(
        self, store: WeightStore, *, partial: bool, checkpoint: bool = False, has_base: bool = True
    ) -> None:
        """Without `has_base`, the served tensors are unusable, so all must be sent whole."""
        super().__init__()
        if partial and not has_base:
            raise PreconditionError(f"The update is partial. {_NEEDS_EVERYTHING}")
        self._store = store
        self._catalog = store.catalog(checkpoint_first=checkpoint)
        self._partial = partial
        self._has_base = has_base
        self._staged: dict[str, TensorSpec] = {}
        self._tied: list[tuple[str, TiedReceiver]] = []
        self._parts: dict[Conversion, _Parts] = {}

    def declare(self, specs: Sequence[TensorSpec], sender: int = 0) -> None:
        self._catalog.check_known(spec.name for spec in specs)
        super().declare(specs, sender)

    def finish(self) -> None:
        """Checks that nothing is missing, and prepares the swap."""
        if not self._staged:
            raise no_tensors()
        if not self._partial:
            self._check_nothing_is_missing()
        self._check_complete()
        for conversion, parts in self._parts.items():
            if len(parts.declared) < len(conversion.parts):
                self._convert(conversion, {**self._store.served_parts(conversion)} | parts.complete)
        for name, tied in self._tied:
            if tied.digest.hexdigest() != digest_of(
                sliced(self._store.staged(name), tied.spec.slice)
            ):
                raise InvalidRequestError(
                    f"{quoted(self._staged[name].name)} and {quoted(tied.spec.name)} differ, but "
                    "the served model ties them. Tie them in the trainer, or serve a checkpoint "
                    "whose tie_word_embeddings is false."
                )
        self._store.prepare_swap(self._staged)

    def swap(self) -> None:
        """After `finish`, and while nothing reads the model."""
        self._store.swap(self._staged)

    def discard(self) -> None:
        super().discard()
        self._parts.clear()

    def _check_nothing_is_missing(self) -> None:
        missing = self._catalog.missing(self._staged, or_language_model=self._has_base)
        for conversion, parts in self._parts.items():
            missing += [name for name in conversion.parts if name not in parts.declared]
        if missing:
            way_out = "Send them too, or set partial to leave them as they are."
            raise InvalidRequestError(
                f"The update lacks {len(missing):,} of the served tensors: {first_few(missing)}. "
                + (way_out if self._has_base else _NEEDS_EVERYTHING)
            )

    def _admit(self, spec: TensorSpec) -> MakeReceiver:
        served = self._catalog.find(spec.name, spec.shape)
        if served is None:
            return Receiver
        check_fit(spec, served)
        make_receiver = self._destination(spec, served)

        def checked(part: TensorSpec) -> Receiver:
            check_fit(part, served)  # Each slice has a dtype of its own.
            return make_receiver(part)

        return checked

    def _destination(self, spec: TensorSpec, served: ServedTensor) -> MakeReceiver:
        if served.part_of:
            conversion = self._store.conversions[served]
            if not conversion.only_renames:
                return self._part(spec, served, conversion).receiver
            served = self._store.entry(served.part_of[0])
        store, name = self._store, served.name
        if name in self._staged:
            return partial(self._tied_receiver, name)
        self._staged[name] = spec
        spare, base = partial(store.spare, name), partial(store.served, name)
        assembly = Assembly(store.like(name).dtype, spare, lambda _: store.filled(name), base)
        return partial(self._receiver, served, assembly)

    def _receiver(self, served: ServedTensor, assembly: Assembly, spec: TensorSpec) -> Receiver:
        if spec.base_digest:
            self._check_base(spec, served)
        return assembly.receiver(spec)

    def _tied_receiver(self, name: str, spec: TensorSpec) -> Receiver:
        tied = TiedReceiver(spec, self._store.like(name).dtype)
        self._tied.append((name, tied))
        return tied

    def _part(self, spec: TensorSpec, part: ServedTensor, conversion: Conversion) -> Assembly:
        if conversion not in self._parts:
            if any(name in self._staged for name in part.part_of):
                raise declared_twice(spec)
            self._staged |= dict.fromkeys(part.part_of, spec)
        parts = self._parts.setdefault(conversion, _Parts())
        if part.name in parts.declared:
            raise declared_twice(spec)
        parts.declared.add(part.name)
        dtype = self._store.like(part.part_of[0]).dtype
        spare = partial(torch.empty, spec.shape, dtype=dtype)
        return Assembly(dtype, spare, partial(self._take_part, conversion, part.name))

    def _take_part(self, conversion: Conversion, name: str, tensor: torch.Tensor) -> None:
        complete = self._parts[conversion].complete
        complete[name] = tensor
        if len(complete) == len(conversion.parts):
            self._convert(conversion, complete)
            complete.clear()

    def _convert(self, conversion: Conversion, parts: dict[str, torch.Tensor]) -> None:
        for name, tensor in conversion.join(parts).items():
            self._store.spare(name).copy_(tensor)
            self._store.filled(name)

    def _check_base(self, spec: TensorSpec, served: ServedTensor) -> None:
        if not self._has_base:
            raise PreconditionError(f"{quoted(spec.name)} is a delta. {_NEEDS_EVERYTHING}")
        if spec.dtype is not served.dtype:
            raise InvalidRequestError(
                f"{quoted(spec.name)} is a delta in {spec.dtype}, but a delta must be in the "
                f"served dtype, {served.dtype}."
            )
        if spec.base_digest != (digest := self._store.digest(served.name, spec.slice)):
            raise PreconditionError(
                f"{quoted(spec.name)} is a delta against {quoted(spec.base_digest)}, but the "
                f"served tensor's digest is {digest!r}. Send it whole."
            )
        self._with_base.add(served.name)
