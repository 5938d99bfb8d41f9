"""Copies tensors from the sender's GPU into the server's, with no stop in host memory."""

from __future__ import annotations

import contextlib
import functools
import logging
from typing import TYPE_CHECKING

from rollout_grpc.core.cuda_driver import DriverError, Gpu, GpuBytes
from rollout_grpc.wire import cuda_ipc

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)


class GpuOutlet:
    """The server's buffer, which is opened on the GPU of the first tensor that lies on one."""

    def __init__(self, offer: str) -> None:
        self._offer = offer
        self._buffer: GpuBytes | None = None
        self._streams: set[int] = set()
        self._cleanup = contextlib.ExitStack()

    def takes(self, tensor: torch.Tensor) -> bool:
        if tensor.is_cuda and self._offer:
            offer, self._offer = self._offer, ""
            try:
                opening = cuda_ipc.opened(Gpu(tensor.device.index), offer)
                self._buffer = self._cleanup.enter_context(opening)
                self._cleanup.callback(self.wait)
            except DriverError as error:
                _warn_once(str(error))
        return tensor.is_cuda and self._buffer is not None

    def write(self, slot: int, at: int, values: torch.Tensor) -> None:
        """Like any operator, it is only queued, behind the work on the current stream."""
        import torch

        assert self._buffer is not None
        gpu, target = self._buffer.gpu, cuda_ipc.slot_of(self._buffer, slot).part(at, values.nbytes)
        if values.device.index != gpu.index:
            values = values.to(torch.device("cuda", gpu.index))
        stream = torch.cuda.current_stream(values.device).cuda_stream
        self._streams.add(stream)
        gpu.copy(target.address, values.data_ptr(), target.size, stream)

    def wait(self) -> None:
        while self._buffer and self._streams:
            self._buffer.gpu.wait(self._streams.pop())

    def close(self) -> None:
        self._cleanup.close()
        self._buffer = None


@functools.cache
def _warn_once(reason: str) -> None:
    _log.warning("The weights go through host memory, since CUDA IPC does not work: %s", reason)
