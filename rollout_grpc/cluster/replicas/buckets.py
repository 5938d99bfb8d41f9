"""An update's batches on their way through the object store."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_grpc.core.weights import Batch

BUCKET_BYTES = 32 << 20
"""Each bucket costs the router over a millisecond for each replica, so they are large."""
# What a batch, a declaration or a chunk weighs, so that very small ones fill a bucket too.
_ENTRY_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Bucket:
    """Batches, with their chunks' bytes in one array, which Ray's readers map without a copy."""

    batches: tuple[Batch, ...]
    """Each chunk's `data` is its slice of the array."""
    data: NDArray[np.uint8]

    def open(self) -> Iterator[Batch]:
        data: Any = self.data.data
        for batch in self.batches:
            yield replace(batch, chunks=tuple(replace(c, data=data[c.data]) for c in batch.chunks))


BucketRef = Awaitable[Bucket]
"""A bucket in the object store. It stays there while anyone holds this."""
PutBucket = Callable[[Bucket], BucketRef]
"""Copies the bucket, and blocks meanwhile."""


class BucketPacker:
    """Its methods block, and return the buckets that they have stored."""

    def __init__(self, put: PutBucket) -> None:
        self._put = put
        self._buffer = np.empty(BUCKET_BYTES, np.uint8)
        self._batches: list[Batch] = []
        self._filled = self._weight = 0

    def add(self, batch: Batch) -> list[BucketRef]:
        """Keeps no reference to the batch's bytes."""
        size = sum(chunk.data.nbytes for chunk in batch.chunks)
        weight = size + _ENTRY_BYTES * (1 + len(batch.tensors) + len(batch.chunks))
        stored = self.flush() if self._weight + weight > BUCKET_BYTES else []
        if size > len(self._buffer):
            self._buffer = np.empty(size, np.uint8)
        chunks = []
        for chunk in batch.chunks:
            place: Any = slice(self._filled, self._filled + chunk.data.nbytes)
            self._buffer[place] = np.frombuffer(chunk.data, np.uint8)
            self._filled = place.stop
            chunks.append(replace(chunk, data=place))
        self._batches.append(replace(batch, chunks=tuple(chunks)))
        self._weight += weight
        return stored

    def flush(self) -> list[BucketRef]:
        bucket = Bucket(tuple(self._batches), self._buffer[: self._filled])
        self._batches, self._filled, self._weight = [], 0, 0
        return [self._put(bucket)] if bucket.batches else []
