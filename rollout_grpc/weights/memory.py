"""Where the served tensors and their staged successors lie, and how one becomes the other."""

import contextlib
import ctypes
import itertools
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch

from rollout_grpc.core.cuda_driver import Gpu
from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.weights.tensors import bytes_of

_ALIGNMENT = 64

# Every parameter or buffer object that stands for one tensor. Tied weights may have several.
Holders = Sequence[torch.Tensor]


class Memory(ABC):
    """All reading and writing of the tensors' values goes through it. They go by their index."""

    gpu: Gpu | None = None
    """The one on which chunks may arrive."""

    def __init__(self, holders: Sequence[Holders]) -> None:
        self._holders = holders

    def adopt_thread(self) -> None:  # noqa: B027
        """Call it first on the thread that stages."""

    def served(self, index: int) -> torch.Tensor:
        return self._holders[index][0].detach()

    @abstractmethod
    def spare(self, index: int) -> torch.Tensor:
        """Contiguous memory like the served tensor, which no forward pass reads."""

    def filled(self, index: int) -> None:  # noqa: B027
        """The spare has been written whole, and its writer holds it no longer."""

    def staged(self, index: int) -> torch.Tensor:
        """What was written to a filled spare."""
        return self.spare(index)

    def prepare_swap(self, indices: Sequence[int]) -> None:  # noqa: B027
        """Does whatever may fail or take long, so that `swap` need not."""

    @abstractmethod
    def swap(self, indices: Sequence[int]) -> None:
        """Makes the spares that were just prepared the served tensors."""

    @abstractmethod
    def release_spares(self) -> None:
        """Gives the spares' memory back until it is next written."""

    @abstractmethod
    def release_all(self) -> None:
        """Gives the served tensors' memory back too. They keep their shapes, but no values."""

    def restore(self) -> None:  # noqa: B027
        """Makes the served tensors writable after `release_all`."""

    def _replace(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for group in self._holders:
            changed = change(group[0].detach())
            for holder in group:
                holder.data = changed


class HostMemory(Memory):
    """Two arenas with one layout. Each tensor is served from one and staged in the other."""

    def __init__(self, holders: Sequence[Holders]) -> None:
        super().__init__(holders)
        sizes = (-(-group[0].nbytes // _ALIGNMENT) * _ALIGNMENT for group in holders)
        self._starts = [0, *itertools.accumulate(sizes)]
        self._arenas = [anonymous_memory(self._starts[-1]) for _ in range(2)]
        self._views = [self._carve(arena) for arena in self._arenas]
        self._spare_side = [0] * len(holders)
        for index, group in enumerate(holders):
            # One at a time, so that each original is freed before the next is copied.
            bytes_of(self.spare(index))[:] = bytes_of(group[0].detach().contiguous())
            self.swap([index])
        trim_heap()

    def spare(self, index: int) -> torch.Tensor:
        return self._views[self._spare_side[index]][index]

    def swap(self, indices: Sequence[int]) -> None:
        for index in indices:
            for holder in self._holders[index]:
                holder.data = self.spare(index)
            self._spare_side[index] ^= 1

    def release_spares(self) -> None:
        if sys.platform == "win32":
            return
        first = 0
        for side, run in itertools.groupby(self._spare_side):
            last = first + len(list(run))
            # The pages at a run's two ends may also hold served tensors.
            start = -(-self._starts[first] // mmap.PAGESIZE) * mmap.PAGESIZE
            end = self._starts[last] // mmap.PAGESIZE * mmap.PAGESIZE
            if start < end:
                self._arenas[side].madvise(mmap.MADV_DONTNEED, start, end - start)
            first = last

    def release_all(self) -> None:
        if sys.platform != "win32":
            for arena in self._arenas:
                arena.madvise(mmap.MADV_DONTNEED)
        trim_heap()

    def _carve(self, arena: mmap.mmap) -> list[torch.Tensor]:
        whole = torch.frombuffer(arena, dtype=torch.uint8)
        return [
            whole[start : start + like.nbytes].view(like.dtype).view(like.shape)
            for start, (like, *_) in zip(self._starts, self._holders, strict=False)
        ]


class DeviceMemory(Memory):
    """For a device other than CUDA. A swap copies the staged tensors from the host."""

    def __init__(self, holders: Sequence[Holders]) -> None:
        super().__init__(holders)
        self._spares: dict[int, torch.Tensor] = {}
        self._released = False
        self._replace(lambda tensor: tensor.contiguous())

    def spare(self, index: int) -> torch.Tensor:
        if index not in self._spares:
            like = self._holders[index][0]
            self._spares[index] = torch.empty(like.shape, dtype=like.dtype)
        return self._spares[index]

    def prepare_swap(self, indices: Sequence[int]) -> None:
        self.restore()

    def swap(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.served(index).copy_(self.spare(index))

    def release_spares(self) -> None:
        self._spares.clear()

    def release_all(self) -> None:
        self._replace(lambda tensor: tensor.new_zeros(()).expand(tensor.shape))
        self._released = True
        self.release_spares()
        empty_caches()
        trim_heap()

    def restore(self) -> None:
        if self._released:
            with room_for("the weights"):
                self._replace(lambda tensor: tensor.new_empty(tensor.shape))
            self._released = False


class InPlaceMemory(Memory):
    """Each tensor is its own spare, so nothing may read the model during an update."""

    def __init__(self, holders: Sequence[Holders], memory: Memory) -> None:
        super().__init__(holders)
        self._memory, self.gpu = memory, memory.gpu

    def adopt_thread(self) -> None:
        self._memory.adopt_thread()

    def spare(self, index: int) -> torch.Tensor:
        self._memory.restore()
        return self._memory.served(index)

    def swap(self, indices: Sequence[int]) -> None:
        pass

    def release_spares(self) -> None:
        pass

    def release_all(self) -> None:
        self._memory.release_all()


@contextlib.contextmanager
def room_for(what: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise PreconditionError(
            f"The server's device has no room for {what}. Free memory on it, and send the update "
            "again."
        ) from None


def empty_caches() -> None:
    """Torch keeps freed memory for itself."""
    for device in (torch.cuda, torch.mps):
        if device.is_available():
            device.empty_cache()


def trim_heap() -> None:
    """glibc would keep a good part of what the original tensors took."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def anonymous_memory(size: int) -> mmap.mmap:
    """Costs nothing until it is written."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    arena = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
            arena.madvise(mmap.MADV_HUGEPAGE)
    return arena
