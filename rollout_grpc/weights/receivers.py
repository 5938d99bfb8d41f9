"""One tensor on its way in: chunks in order, cast, checked and written."""

import math
from collections.abc import Callable

import numpy as np
import torch
import xxhash

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.cuda_driver import GpuBytes
from rollout_grpc.core.deltas import apply_delta
from rollout_grpc.core.errors import CorruptUpdateError, InvalidRequestError
from rollout_grpc.core.weights import MAX_DELTA_SPAN, Chunk, TensorSpec
from rollout_grpc.weights.tensors import Bytes, all_finite, bytes_of, torch_dtype, wire_dtype


class Receiver:
    """Sees that a tensor's bytes arrive whole and in order. By itself it keeps none of them."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self._name = f"{quoted(spec.name)}{spec.slice or ''}"
        self._size = math.prod(spec.sent_shape) * spec.dtype.itemsize
        self._received = 0
        self._split_value = b""

    def write(self, chunk: Chunk) -> None:
        self._check(chunk)
        if chunk.delta_span:
            self._take_delta(chunk)
        elif chunk.on_gpu:
            self._take_from_gpu(chunk.on_gpu)
        else:
            self._take_bytes(chunk.data)
        self._received += chunk.delta_span or chunk.size

    def check_complete(self) -> None:
        if self._received < self._size:
            raise CorruptUpdateError(
                f"Only {self._received:,} of the {self._size:,} bytes of {self._name} came "
                "before the commit. Send the update again."
            )

    def _check(self, chunk: Chunk) -> None:
        if chunk.offset != self._received:
            raise CorruptUpdateError(
                f"A chunk of {self._name} starts at byte {chunk.offset:,}, but the next byte is "
                f"{self._received:,}. Send a tensor's chunks in order, without gaps."
            )
        end = chunk.offset + (chunk.delta_span or chunk.size)
        if end > self._size:
            raise InvalidRequestError(
                f"A chunk of {self._name} ends at byte {end:,}, but its shape and dtype make "
                f"{self._size:,} bytes."
            )
        if chunk.checksum is not None and xxhash.xxh3_64_intdigest(chunk.data) != chunk.checksum:
            raise CorruptUpdateError(
                f"The chunk of {self._name} at byte {chunk.offset:,} does not match its checksum "
                "(XXH3-64). Send the update again."
            )
        if chunk.delta_span and not self.spec.base_digest:
            raise InvalidRequestError(f"{self._name} has a delta, but no base_digest.")
        if chunk.delta_span > MAX_DELTA_SPAN:
            raise InvalidRequestError(
                f"A delta of {self._name} stands for {chunk.delta_span:,} bytes, but one may stand "
                f"for {MAX_DELTA_SPAN:,}. Split it."
            )
        if chunk.delta_span and (chunk.offset | end) % self.spec.dtype.itemsize:
            raise InvalidRequestError(
                f"A delta of {self._name} spans bytes {chunk.offset:,} to {end:,}, which splits "
                f"a {self.spec.dtype} value."
            )

    def _take_bytes(self, data: memoryview) -> None:
        itemsize = self.spec.dtype.itemsize
        if self._split_value:
            data = memoryview(self._split_value + data)
        whole = len(data) - len(data) % itemsize
        self._split_value = bytes(data[whole:])
        if whole:
            self._take_values(self._received // itemsize, np.frombuffer(data[:whole], np.uint8))

    def _take_from_gpu(self, source: GpuBytes) -> None:
        data = np.empty(source.size, np.uint8)
        _read(source, data.ctypes.data)
        self._take_bytes(data.data)

    def _take_values(self, start: int, data: Bytes) -> None:
        """`data` holds whole values, from the `start`-th on."""

    def _take_delta(self, chunk: Chunk) -> None:
        raise InvalidRequestError(f"{self._name} cannot be sent as a delta. Send its bytes.")

    def _cast(self, data: Bytes, dtype: torch.dtype) -> torch.Tensor:
        # The copy is aligned, and out of the sender's reach.
        sent = torch.from_numpy(data.copy()).view(torch_dtype(self.spec.dtype))
        cast = sent.to(dtype)
        if not dtype.is_floating_point and not torch.equal(cast.to(sent.dtype), sent):
            raise InvalidRequestError(f"{self._name} holds a value that {dtype} cannot.")
        return cast


class StagingReceiver(Receiver):
    """Fills a tensor. What it checks is its own copy, which the sender cannot change.

    It asks for the tensor at the first chunk, and hands it to `done` after the last. In between is
    the only time that it holds the tensor, or the `base` that deltas go by.
    """

    def __init__(
        self,
        spec: TensorSpec,
        dtype: torch.dtype,
        spare: Callable[[], torch.Tensor],
        done: Callable[[torch.Tensor], object],
        base: Callable[[], torch.Tensor] | None = None,
    ) -> None:
        super().__init__(spec)
        if spec.base_digest and base is None:
            raise InvalidRequestError(f"{self._name} cannot be sent as a delta. Send its bytes.")
        self._dtype, self._get_spare, self._done, self._get_base = dtype, spare, done, base
        self._spare: torch.Tensor | None = None
        self._host_bytes: Bytes | None = None
        self._base: torch.Tensor | None = None
        if not self._size:
            done(spare())

    def write(self, chunk: Chunk) -> None:
        super().write(chunk)
        if self._spare is not None and self._received == self._size:
            spare, self._spare, self._host_bytes, self._base = self._spare, None, None, None
            self._done(spare)

    def _take_values(self, start: int, data: Bytes) -> None:
        if self._dtype != torch_dtype(self.spec.dtype):
            data = bytes_of(self._cast(data, self._dtype))
        spare = self._held_spare()
        if self._host_bytes is None:
            staged = data.copy()
            values = torch.from_numpy(staged).view(self._dtype)
            spare.view(-1)[start : start + len(values)].copy_(values)
        else:
            offset = start * self._dtype.itemsize
            staged = self._host_bytes[offset : offset + len(data)]
            staged[:] = data
        self._require_finite(all_finite(staged, self._dtype))

    def _take_from_gpu(self, source: GpuBytes) -> None:
        (start, before), (count, beyond) = (
            divmod(size, self._dtype.itemsize) for size in (self._received, source.size)
        )
        if self._dtype != torch_dtype(self.spec.dtype) or before or beyond or not count:
            super()._take_from_gpu(source)
            return
        staged = self._held_spare().view(-1)[start : start + count]
        _read(source, staged.data_ptr())
        if staged.is_cpu:
            self._require_finite(all_finite(bytes_of(staged), self._dtype))
        else:  # The extremes are NaN if any value is.
            self._require_finite(all(map(math.isfinite, torch.stack(staged.aminmax()).tolist())))

    def _held_spare(self) -> torch.Tensor:
        if self._spare is None:
            self._spare = self._get_spare()
            self._host_bytes = bytes_of(self._spare) if self._spare.is_cpu else None
        return self._spare

    def _take_delta(self, chunk: Chunk) -> None:
        if self._base is None:
            assert self._get_base is not None
            self._base = self._get_base().reshape(-1)
        start, count = (n // self.spec.dtype.itemsize for n in (chunk.offset, chunk.delta_span))
        base = self._base[start : start + count]
        data = bytes_of(base.to("cpu", torch_dtype(self.spec.dtype))).copy()
        try:
            apply_delta(bytes(chunk.data), data.view(np.uint16))
        except CorruptUpdateError as error:
            raise CorruptUpdateError(
                f"The delta of {self._name} at byte {chunk.offset:,} is malformed: {error}."
            ) from None
        self._take_values(start, data)

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            raise InvalidRequestError(
                f"{self._name} is not finite: it holds NaN, infinity, or a value beyond "
                f"{wire_dtype(self._dtype)}'s largest, {torch.finfo(self._dtype).max:.6g}. "
                "Check whether training has diverged."
            )


class TiedReceiver(Receiver):
    """A tied tensor under its second name. Only its digest is kept, to compare with the first."""

    def __init__(self, spec: TensorSpec, dtype: torch.dtype) -> None:
        super().__init__(spec)
        self._dtype = torch_dtype(wire_dtype(dtype))
        self.digest = xxhash.xxh3_128()

    def _take_values(self, start: int, data: Bytes) -> None:
        self.digest.update(bytes_of(self._cast(data, self._dtype)).data)


def _read(source: GpuBytes, address: int) -> None:
    source.read_into(address, torch.cuda.current_stream(source.gpu.index).cuda_stream)
