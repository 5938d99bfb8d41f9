"""Packs declarations and chunks into batches, and sends them inline or through shared memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeGuard

import numpy as np
import xxhash

from rollout_client.weights.calls import UpdateCall
from rollout_client.weights.cuda_ipc import GpuOutlet
from rollout_client.weights.reader import chunks_of
from rollout_client.weights.relay import RelayCall
from rollout_client.weights.tensors import Tensor, is_torch_tensor
from rollout_grpc.core.weights import DType, TensorSpec
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire import cuda_ipc
from rollout_grpc.wire.chunks import MAX_BATCH_ENTRIES, serialize_batch
from rollout_grpc.wire.shared_memory import SLOT_BYTES, SLOTS, Ring
from rollout_grpc.wire.weights import spec_to_message

if TYPE_CHECKING:
    import torch


class Outlet(Protocol):
    capacity: int
    borrowed: int
    """How many bytes of the next batch's payload are still the caller's own memory."""

    def write(self, at: int, data: memoryview) -> None:
        """Adds `data` to the next batch's payload."""

    def copy_borrowed(self) -> None: ...

    def send(self, batch: pb.WeightBatch, size: int) -> None: ...


class InlineOutlet:
    """gRPC takes only `bytes`. Making those is the one copy that most of a tensor needs."""

    # A message costs both ends about as much as copying it, so they are large. They stay under
    # gRPC's usual limit of 4 MiB, which a proxy may have.
    capacity = 7 << 19

    def __init__(self, call: UpdateCall | RelayCall) -> None:
        self.borrowed = 0
        self._call = call
        self._copies: list[bytes] = []
        self._views: list[memoryview] = []
        # Freeing one large block makes glibc keep twice as much. Otherwise it gives each message's
        # pages back, and the next message faults them in again.
        bytes(4 * self.capacity)

    def write(self, at: int, data: memoryview) -> None:
        self._views.append(data)
        self.borrowed += len(data)

    def copy_borrowed(self) -> None:
        self._copies.append(b"".join(self._views))
        self._views, self.borrowed = [], 0

    def send(self, batch: pb.WeightBatch, size: int) -> None:
        message = serialize_batch(batch, [*self._copies, *self._views])
        self._copies, self._views, self.borrowed = [], [], 0
        self._call.send(message)


class RelayOutlet(InlineOutlet):
    capacity = 2 << 20  # A sender holds a batch for each replica.


class RingOutlet:
    capacity, borrowed = SLOT_BYTES, 0

    def __init__(self, call: UpdateCall, ring: Ring, gpu: GpuOutlet) -> None:
        self.gpu = gpu
        self._call = call
        self._ring = ring
        self._slot = 0

    def write(self, at: int, data: memoryview) -> None:
        # Unlike a memoryview's own assignment, numpy lets the other threads run meanwhile.
        target = np.frombuffer(self._ring.slot(self._slot), np.uint8, len(data), at)
        target[:] = np.frombuffer(data, np.uint8)

    def copy_borrowed(self) -> None:
        pass

    def write_on_gpu(self, at: int, values: torch.Tensor) -> None:
        self.gpu.write(self._slot, at, values)

    def send(self, batch: pb.WeightBatch, size: int) -> None:
        batch.slot = self._slot
        self.gpu.wait()
        self._ring.mark_full(self._slot)
        self._call.send(pb.StreamWeightsRequest(batch=batch).SerializeToString())
        self._slot = (self._slot + 1) % SLOTS
        self._call.wait_until(lambda: self._ring.is_free(self._slot))


class BatchWriter:
    """Chunks belong to the tensor that was declared last, and follow each other."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._batch = pb.WeightBatch()
        self._size = 0
        self._gpu_size = 0
        self._span = 0
        self._tensor = -1
        self._offset = 0

    def declare(self, spec: TensorSpec) -> None:
        self._make_room(0)
        self._batch.tensors.append(spec_to_message(spec))
        self._tensor += 1
        self._offset = 0

    def write(self, data: memoryview, delta_span: int = 0) -> None:
        """One delta, or bytes of any length. Keeps no reference to `data`."""
        for chunk in [data] if delta_span else chunks_of(data):
            self._add_chunk(chunk, delta_span)
        if 2 * self._outlet.borrowed >= self._outlet.capacity:
            self.flush()
        else:
            self._outlet.copy_borrowed()

    def takes_on_gpu(self, tensor: Tensor) -> TypeGuard[torch.Tensor]:
        outlet = self._outlet
        return (
            is_torch_tensor(tensor) and isinstance(outlet, RingOutlet) and outlet.gpu.takes(tensor)
        )

    def write_on_gpu(self, tensor: torch.Tensor, dtype: DType) -> None:
        """All of a tensor that it `takes_on_gpu`."""
        import torch

        assert isinstance(self._outlet, RingOutlet)
        values = tensor.detach().contiguous().view(-1)
        while len(values):
            self._make_room(0)
            count = (cuda_ipc.SLOT_BYTES - self._gpu_size) // dtype.itemsize
            if not count:
                self.flush()
                continue
            piece, values = values[:count].to(getattr(torch, dtype.value)), values[count:]
            self._batch.chunks.add(
                tensor=self._tensor, offset=self._offset, size=piece.nbytes, on_gpu=True
            )
            self._outlet.write_on_gpu(self._gpu_size, piece)
            self._gpu_size += piece.nbytes
            self._offset += piece.nbytes

    def flush(self) -> None:
        self._outlet.send(self._batch, self._size)
        self._batch = pb.WeightBatch()
        self._size = self._gpu_size = self._span = 0

    def _add_chunk(self, data: memoryview, delta_span: int) -> None:
        span = delta_span or len(data)
        self._make_room(span)
        self._batch.chunks.add(
            tensor=self._tensor,
            offset=self._offset,
            size=len(data),
            checksum=xxhash.xxh3_64_intdigest(data),
            delta_span=delta_span,
        )
        self._outlet.write(self._size, data)
        self._size += len(data)
        self._span += span
        self._offset += span

    def _make_room(self, span: int) -> None:
        # A delta counts as the bytes that it stands for, so that the server is not kept waiting.
        entries = len(self._batch.tensors) + len(self._batch.chunks)
        if self._span + span > self._outlet.capacity or entries == MAX_BATCH_ENTRIES:
            self.flush()
