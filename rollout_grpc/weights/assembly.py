"""One tensor, put together from the slices that its senders hold."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import CorruptUpdateError, InvalidRequestError
from rollout_grpc.core.weights import MAX_SLICES, TensorSpec
from rollout_grpc.weights.receivers import Receiver, StagingReceiver
from rollout_grpc.weights.tensors import sliced


class Coverage:
    """Sees that each of a tensor's values is declared exactly once."""

    def __init__(self, first: TensorSpec) -> None:
        self._first = first
        self._declared = 0
        self._starts = self._ends = np.empty((0, len(first.shape)), np.uint64)

    def add(self, spec: TensorSpec) -> None:
        name, shape = quoted(spec.name), self._first.shape
        if spec is not self._first and not (spec.slice and self._first.slice):
            raise declared_twice(spec)
        if spec.shape != shape:
            raise InvalidRequestError(
                f"The slices of {name} give it the shapes {list(shape)} and {list(spec.shape)}. "
                "Each must give the shape of the whole tensor."
            )
        if spec.slice:
            start, end = np.array([spec.slice.offsets, spec.slice.ends], np.uint64)
            if ((self._starts < end) & (start < self._ends)).all(axis=1).any():
                raise InvalidRequestError(
                    f"The slice {spec.slice} of {name} overlaps another. Send each value once."
                )
            if len(self._starts) == MAX_SLICES:
                raise InvalidRequestError(f"{name} may come in {MAX_SLICES:,} slices at most.")
            self._starts = np.vstack([self._starts, start])
            self._ends = np.vstack([self._ends, end])
        self._declared += math.prod(spec.sent_shape)

    def check_complete(self) -> None:
        if self._declared < (count := math.prod(self._first.shape)):
            raise CorruptUpdateError(
                f"The slices of {quoted(self._first.name)} hold only {self._declared:,} of its "
                f"{count:,} values. Check that every rank that holds a shard is a sender."
            )


class Assembly:
    """Makes the receivers that fill one tensor, from slices that do not overlap.

    It asks for the tensor at the first chunk, and hands it to `done` after the last. In between is
    the only time that it holds the tensor, or the `base` that deltas go by.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        spare: Callable[[], torch.Tensor],
        done: Callable[[torch.Tensor], object],
        base: Callable[[], torch.Tensor] | None = None,
    ) -> None:
        self._dtype, self._get_spare, self._done, self._get_base = dtype, spare, done, base
        self._whole: torch.Tensor | None = None
        self._base: torch.Tensor | None = None
        self._filled = 0

    def receiver(self, spec: TensorSpec) -> Receiver:
        base = partial(self._base_of, spec) if self._get_base else None
        spare, done = partial(self._spare_for, spec), partial(self._take, spec)
        return StagingReceiver(spec, self._dtype, spare, done, base)

    def _spare_for(self, spec: TensorSpec) -> torch.Tensor:
        if self._whole is None:
            self._whole = self._get_spare()
        place = sliced(self._whole, spec.slice)
        return place if place.is_contiguous() else place.new_empty(place.shape)

    def _base_of(self, spec: TensorSpec) -> torch.Tensor:
        if self._base is None:
            assert self._get_base is not None
            self._base = self._get_base()
        return sliced(self._base, spec.slice)

    def _take(self, spec: TensorSpec, values: torch.Tensor) -> None:
        whole = self._whole
        assert whole is not None
        if not (place := sliced(whole, spec.slice)).is_contiguous():
            place.copy_(values)
        self._filled += values.numel()
        if self._filled == whole.numel():
            self._whole = self._base = None
            self._done(whole)


def declared_twice(spec: TensorSpec) -> InvalidRequestError:
    return InvalidRequestError(
        f"{quoted(spec.name)} is declared twice, under this name or another. Send it once."
    )
