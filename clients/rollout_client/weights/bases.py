"""The sender's copy of what it sent last, against which the next push finds its deltas."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from rollout_client.connection import Connection
from rollout_client.weights.batches import BatchWriter
from rollout_grpc.core.deltas import Words, encode_delta
from rollout_grpc.core.machine import available_memory
from rollout_grpc.core.weights import ServedTensor, ServedWeights, TensorSpec

# Unasked, the copy may take no more than this share of the host's available memory.
_MEMORY_SHARE = 0.25

_BY_CONNECTION: "weakref.WeakKeyDictionary[Connection, Bases]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class _Base:
    words: Words
    digest: str


class Bases:
    """Each base is known by its own digest, so one that the server never took is just not used."""

    def __init__(self) -> None:
        self._bases: dict[str, _Base] = {}

    @staticmethod
    def of(connection: Connection) -> "Bases":
        return _BY_CONNECTION.setdefault(connection, Bases())

    def __bool__(self) -> bool:
        return bool(self._bases)

    def clear(self) -> None:
        self._bases.clear()

    def pay_for(self, weights: ServedWeights) -> bool:
        """An optimizer's step changes few 16-bit values, but nearly all 32-bit ones."""
        sizes = [(t.dtype, t.nbytes) for t in weights.tensors]
        total = sum(size for _, size in sizes)
        if 2 * sum(size for dtype, size in sizes if dtype.itemsize == 2) < total:
            return False
        return bool(self) or total <= _MEMORY_SHARE * available_memory()

    def send(
        self, writer: BatchWriter, name: str, served: ServedTensor, chunks: Iterable[memoryview]
    ) -> None:
        """Sends a tensor, given in the served dtype, and keeps it as the next base."""
        # Taken out while it is rewritten, so that a failure leaves no base with a wrong digest.
        base = self._bases.pop(served.name, None)
        base_digest = served.digest if base and base.digest == served.digest else ""
        size = served.nbytes // 2
        words = base.words if base and len(base.words) == size else np.empty(size, np.uint16)
        writer.declare(TensorSpec(name, served.dtype, served.shape, base_digest))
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
        self._bases[served.name] = _Base(words, digest.hexdigest())
