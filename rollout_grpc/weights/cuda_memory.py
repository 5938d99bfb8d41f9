"""The served tensors on a GPU, and their staged successors beside them where there is room."""

import contextlib
import mmap
import weakref
from collections.abc import Sequence

import torch

from rollout_grpc.core.cuda_driver import DriverError, Gpu
from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.weights.memory import Holders, Memory, anonymous_memory, room_for, trim_heap

# The rest of the GPU's free memory is left to the steps that go on, and to a trainer beside us.
_STAGING_SHARE = 0.5
_ALIGNMENT = 256


class CudaMemory(Memory):
    """A swap copies into the served tensors, so fused buffers and captured graphs stay valid.

    Spares on the GPU last for one update. Those that it has no room for lie in pinned host memory,
    and are kept for the next.
    """

    def __init__(self, holders: Sequence[Holders]) -> None:
        super().__init__(holders)
        self._replace(lambda t: (t if t.untyped_storage().resizable() else t.clone()).contiguous())
        self._device = holders[0][0].device
        self.gpu: Gpu = Gpu(self._device.index)
        self._on_gpu: dict[int, torch.Tensor] | None = None
        self._on_host: dict[int, torch.Tensor] = {}
        self._pinned: list[torch.Tensor] = []
        weakref.finalize(self, _unpin, self.gpu, self._pinned).atexit = False
        self._freed: list[tuple[torch.UntypedStorage, int]] = []

    def adopt_thread(self) -> None:
        """On a stream of its own, staging neither waits for the steps nor holds them up."""
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(torch.cuda.Stream(self._device, priority=-1))

    def spare(self, index: int) -> torch.Tensor:
        if self._on_gpu is None:
            self._on_gpu = self._gpu_spares()
        if index in self._on_gpu:
            return self._on_gpu[index]
        if index not in self._on_host:
            self._on_host[index] = self._host_spare(self.served(index))
        return self._on_host[index]

    def prepare_swap(self, indices: Sequence[int]) -> None:
        self.restore()
        torch.cuda.current_stream(self._device).synchronize()

    def swap(self, indices: Sequence[int]) -> None:
        for index in indices:
            if self.spare(index).data_ptr() != (served := self.served(index)).data_ptr():
                served.copy_(self.spare(index), non_blocking=True)
        torch.cuda.current_stream(self._device).synchronize()
        # Here and now, so that a trainer on this GPU has the memory back when its push returns.
        self._release_gpu_spares()

    def release_spares(self) -> None:
        _unpin(self.gpu, self._pinned)
        self._on_host.clear()
        self._release_gpu_spares()

    def release_all(self) -> None:
        """It empties the storages, since other views of a fused buffer would keep that alive."""
        for holder in (holder for group in self._holders for holder in group):
            if size := (storage := holder.untyped_storage()).nbytes():
                self._freed.append((storage, size))
                storage.resize_(0)
        self.release_spares()
        trim_heap()

    def restore(self) -> None:
        with room_for("the weights"):
            while self._freed:
                storage, size = self._freed[-1]
                storage.resize_(size)
                self._freed.pop()

    def _release_gpu_spares(self) -> None:
        self._on_gpu = None
        torch.cuda.empty_cache()

    def _gpu_spares(self) -> dict[int, torch.Tensor]:
        served = [self.served(index) for index in range(len(self._holders))]
        if self._freed:
            # They hold no values to protect, so each is its own spare.
            with contextlib.suppress(PreconditionError):
                self.restore()
                return dict(enumerate(served))
        room = torch.cuda.mem_get_info(self._device)[0] * _STAGING_SHARE
        starts, end = {}, 0
        for index, tensor in enumerate(served):
            if end + tensor.nbytes <= room:
                starts[index] = end
                end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        try:
            arena = served[0].new_empty(end, dtype=torch.uint8)
        except torch.OutOfMemoryError:  # Another process was quicker.
            return {}
        return {index: _shaped(arena[start:], served[index]) for index, start in starts.items()}

    def _host_spare(self, like: torch.Tensor) -> torch.Tensor:
        """torch's own pinned allocations are rounded up to powers of two, and are not freed."""
        size = max(1, -(-like.nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE
        pages = torch.frombuffer(anonymous_memory(size), dtype=torch.uint8)
        with contextlib.suppress(DriverError):  # Unpinned, it only uploads more slowly.
            self.gpu.pin(pages.data_ptr(), size)
            self._pinned.append(pages)
        return _shaped(pages, like)


def _unpin(gpu: Gpu, pinned: list[torch.Tensor]) -> None:
    """Before they are unmapped, or the driver would take the next pages there for these."""
    while pinned:
        gpu.unpin(pinned[-1].data_ptr())
        pinned.pop()


def _shaped(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return memory[: like.nbytes].view(like.dtype).view(like.shape)
