"""The buffer on the server's GPU through which a sender on its host passes tensor data.

It has a slot for each of the ring's, under the same flag. The server allocates it for one call,
apart from everything else, so a sender reaches nothing but the buffer, and the server never opens
a handle from the wire. Nothing is ever served from the buffer.
"""

import contextlib
import ctypes
import re
import secrets
from collections.abc import Iterator

from rollout_grpc.core.cuda_driver import HANDLE_BYTES, DriverError, Gpu, GpuBytes
from rollout_grpc.wire.shared_memory import SLOTS

RESPONSE_HEADER = "rollout-cuda-ipc"
SLOT_BYTES = 64 << 20

_MARK_BYTES = 16
_OFFER = re.compile(f"[0-9a-f]{{{2 * (HANDLE_BYTES + _MARK_BYTES)}}}")
_STREAM = 2  # The calling thread's own, CU_STREAM_PER_THREAD.


def slot_of(buffer: GpuBytes, index: int) -> GpuBytes:
    return buffer.part(index * SLOT_BYTES, SLOT_BYTES)


def create(gpu: Gpu) -> tuple[GpuBytes, str]:
    """A new buffer, and the offer that names it: its handle, and the mark that it begins with."""
    buffer = GpuBytes(gpu, gpu.allocate(SLOTS * SLOT_BYTES), SLOTS * SLOT_BYTES)
    try:
        mark = ctypes.create_string_buffer(secrets.token_bytes(_MARK_BYTES), _MARK_BYTES)
        gpu.copy(buffer.address, ctypes.addressof(mark), _MARK_BYTES, _STREAM)
        gpu.wait(_STREAM)
        return buffer, (gpu.export(buffer.address) + mark.raw).hex()
    except DriverError:
        gpu.free(buffer.address)
        raise


@contextlib.contextmanager
def opened(gpu: Gpu, offer: str) -> Iterator[GpuBytes]:
    """The server's buffer in the sender's process. Nothing in the offer is taken on trust."""
    if not _OFFER.fullmatch(offer):
        raise DriverError("The server's handle is malformed.")
    raw = bytes.fromhex(offer)
    address = gpu.open(raw[:HANDLE_BYTES])
    try:
        buffer = GpuBytes(gpu, address, SLOTS * SLOT_BYTES)
        if (size := gpu.bytes_from(address)) < buffer.size:
            raise DriverError(f"The server's buffer has {size:,} bytes, not {buffer.size:,}.")
        mark = ctypes.create_string_buffer(_MARK_BYTES)
        buffer.part(0, _MARK_BYTES).read_into(ctypes.addressof(mark), _STREAM)
        if mark.raw != raw[HANDLE_BYTES:]:
            raise DriverError("The server's handle opens other memory than its buffer.")
        yield buffer
    finally:
        gpu.close(address)
