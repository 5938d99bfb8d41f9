"""The sender's copy of what it sent last, against which the next push finds its deltas."""

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from rollout_client.connection import Connection
from rollout_client.weights.batches import BatchWriter
from rollout_grpc.core.deltas import Words, encode_delta
from rollout_grpc.core.machine import available_memory
from rollout_grpc.core.weights import MAX_SLICES, ServedWeights, TensorSpec

# Unasked, the copy may take no more than this share of the host's available memory.
_MEMORY_SHARE = 0.25

_BY_CONNECTION: "weakref.WeakKeyDictionary[Connection, Bases]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class _Base:
    spec: TensorSpec
    words: Words
    digest: str


class Bases:
    """Each base is known by its own digest, so one that the server never took is just not used."""

    def __init__(self) -> None:
        self._bases: dict[str, _Base] = {}
        self._served: dict[str, str] = {}

    @staticmethod
    def of(connection: Connection) -> "Bases":
        return _BY_CONNECTION.setdefault(connection, Bases())

    def __bool__(self) -> bool:
        return bool(self._bases)

    def clear(self) -> None:
        self._bases.clear()

    def compare(self, describe: Callable[..., ServedWeights]) -> ServedWeights:
        """Finds out which bases the server holds, and passes on its description."""
        slices = [base.spec for base in self._bases.values() if base.spec.slice]
        # A server of the first release gives digests only of all tensors.
        weights = describe(digests=bool(self) and not slices)
        self._served = {tensor.name: tensor.digest for tensor in weights.tensors}
        specs = [base.spec for base in self._bases.values()] if slices else []
        for start in range(0, len(specs), MAX_SLICES):
            some = specs[start : start + MAX_SLICES]
            digests = describe(slices=some).slice_digests
            self._served.update(zip((spec.name for spec in some), digests, strict=True))
        return weights

    def pay_for(self, weights: ServedWeights, share: float) -> bool:
        """An optimizer's step changes few 16-bit values, but nearly all 32-bit ones."""
        sizes = [(t.dtype, t.nbytes) for t in weights.tensors]
        total = sum(size for _, size in sizes)
        if 2 * sum(size for dtype, size in sizes if dtype.itemsize == 2) < total:
            return False
        return bool(self) or share * total <= _MEMORY_SHARE * available_memory()

    def send(
        self, writer: BatchWriter, spec: TensorSpec, served_name: str, chunks: Iterable[memoryview]
    ) -> None:
        """Sends a tensor or a slice, given in the served dtype, and keeps it as the next base."""
        kept_as = replace(spec, name=served_name)
        # Taken out while it is rewritten, so that a failure leaves no base with a wrong digest.
        base = self._bases.pop(served_name, None)
        if base is None or base.spec != kept_as:
            size = math.prod(spec.sent_shape) * spec.dtype.itemsize // 2
            base = _Base(kept_as, np.empty(size, np.uint16), "")
        base_digest = base.digest if base.digest == self._served.get(served_name) else ""
        words = base.words
        writer.declare(replace(spec, base_digest=base_digest))
        digest = xxhash.xxh3_128()
        start = 0
        for chunk in chunks:
            new = np.frombuffer(chunk, np.uint16)
            kept = words[start : start + len(new)]
            if code := base_digest and encode_delta(kept, new):
                writer.write(memoryview(code), delta_span=len(chunk))
            else:
                writer.write(chunk)
            kept[:] = new
            digest.update(chunk)
            start += len(new)
        self._bases[served_name] = _Base(kept_as, words, digest.hexdigest())
