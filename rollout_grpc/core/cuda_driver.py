"""The few calls of the CUDA driver that torch lacks: IPC without pickles, and exact pinning."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass

LIBRARY = "libcuda.so.1"
HANDLE_BYTES = 64

_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * HANDLE_BYTES),)


_ARGUMENTS: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemGetAddressRange_v2": [POINTER(c_uint64), POINTER(c_size_t), c_uint64],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuIpcGetMemHandle": [POINTER(_Handle), c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _Handle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
}


class DriverError(RuntimeError):
    """A call has failed, or there is no driver."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """By torch's number for it. Any thread may call, and a stream is torch's `cuda_stream`."""

    index: int

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", address, size)
        return address.value

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", address)

    def export(self, address: int) -> bytes:
        """A handle with which another process opens the whole allocation."""
        handle = _Handle()
        self._call("cuIpcGetMemHandle", handle, address)
        return bytes(handle)

    def open(self, handle: bytes) -> int:
        address = c_uint64()
        self._call(
            "cuIpcOpenMemHandle_v2", address, _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS
        )
        return address.value

    def close(self, address: int) -> None:
        self._call("cuIpcCloseMemHandle", address)

    def bytes_from(self, address: int) -> int:
        """To the end of the allocation that holds it."""
        start, size = c_uint64(), c_size_t()
        self._call("cuMemGetAddressRange_v2", start, size, address)
        return start.value + size.value - address

    def pin(self, address: int, size: int) -> None:
        self._call("cuMemHostRegister_v2", address, size, 0)

    def unpin(self, address: int) -> None:
        self._call("cuMemHostUnregister", address)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Queues it. Either address may be on the host."""
        self._call("cuMemcpyAsync", target, source, size, stream)

    def wait(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def _call(self, name: str, *arguments: object) -> None:
        with _current(_context(self.index)):
            _call(name, *arguments)


@dataclass(frozen=True, slots=True)
class GpuBytes:
    """A range of a GPU's memory that this process may address."""

    gpu: Gpu
    address: int
    size: int

    def part(self, start: int, size: int) -> "GpuBytes":
        if not 0 <= start <= start + size <= self.size:
            raise IndexError(f"Bytes {start:,} to {start + size:,} lie beyond {self.size:,}.")
        return GpuBytes(self.gpu, self.address + start, size)

    def read_into(self, address: int, stream: int) -> None:
        self.gpu.copy(address, self.address, self.size, stream)
        self.gpu.wait(stream)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
        for name, types in _ARGUMENTS.items():
            getattr(library, name).argtypes = types
    except (OSError, AttributeError) as error:
        raise DriverError(f"The CUDA driver cannot be loaded: {error}") from None
    return library


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorName(code, text)
        raise DriverError(f"{name} failed: {text.value.decode() if text.value else code}")


@functools.cache
def _context(index: int) -> c_void_p:
    """The device's primary context, which is the one that torch uses."""
    device, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", device, index)
    _call("cuDevicePrimaryCtxRetain", context, device)
    return context


@contextlib.contextmanager
def _current(context: c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", c_void_p())
