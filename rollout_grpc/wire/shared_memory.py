"""The ring of shared memory through which a sender on the server's host passes tensor data.

It is one file: a page of flags, one byte for each slot, and then the slots. The sender fills a
slot whose flag is 0, sets the flag, and names the slot in a batch. The server clears the flag
when it has copied the bytes out. Nothing is ever served from the ring.
"""

import contextlib
import mmap
import os
import re
import secrets
import sys
from pathlib import Path
from typing import Self

from rollout_grpc.core.errors import InvalidRequestError

if sys.platform == "linux":
    import fcntl

RESPONSE_HEADER = "rollout-shared-memory"

# 16 MiB: enough for both sides to work at once, and a quarter of Docker's default /dev/shm.
SLOTS = 4
SLOT_BYTES = 4 << 20

_FLAGS_BYTES = 4096
_RING_BYTES = _FLAGS_BYTES + SLOTS * SLOT_BYTES
_FOLDER = Path("/dev/shm")
_NAME = re.compile(r"rollout-grpc-[0-9a-f]{32}")


class Ring:
    """Its memory is freed once the name is unlinked and both sides have dropped their views."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        self._mapping = mmap.mmap(descriptor, _RING_BYTES, flags=flags)
        self._memory = memoryview(self._mapping)

    @classmethod
    def create(cls) -> Self | None:
        """Returns None where there is no /dev/shm, no room in it, or no file descriptor left."""
        if sys.platform != "linux":
            return None
        path = _FOLDER / f"rollout-grpc-{secrets.token_hex(16)}"
        try:
            _remove_orphans()
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError:
            return None
        try:
            # The mapping holds the lock, and the kernel drops it when this process dies.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            # Without this, a full /dev/shm would show only at a write, as SIGBUS.
            os.posix_fallocate(descriptor, 0, _RING_BYTES)
            return cls(path.name, descriptor)
        except OSError:
            path.unlink()
            return None
        finally:
            os.close(descriptor)

    @classmethod
    def attach(cls, name: str) -> Self | None:
        """Returns None on another host, in another container, or as another user."""
        if sys.platform != "linux" or not _NAME.fullmatch(name):
            return None
        try:
            with open(os.open(_FOLDER / name, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
                ring = cls(name, file.fileno())
            # With the name gone, nothing is left behind even if the server is killed.
            ring.unlink()
        except (OSError, ValueError):
            return None
        return ring

    def unlink(self) -> None:
        (_FOLDER / self.name).unlink(missing_ok=True)

    def discard(self) -> None:
        """Frees the memory now, though a frozen sender or an error's traceback has views of it."""
        self.unlink()
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._mapping.madvise(mmap.MADV_REMOVE)
        del self._mapping, self._memory

    def slot(self, index: int) -> memoryview:
        if index >= SLOTS:
            raise InvalidRequestError(f"slot is {index}, but must be below {SLOTS}.")
        start = _FLAGS_BYTES + index * SLOT_BYTES
        return self._memory[start : start + SLOT_BYTES]

    def is_free(self, index: int) -> bool:
        return not self._memory[index]

    def mark_full(self, index: int) -> None:
        self._memory[index] = 1

    def mark_free(self, index: int) -> None:
        self._memory[index] = 0


def _remove_orphans() -> None:
    """A server that is killed before its sender has attached leaves the file behind."""
    assert sys.platform == "linux"
    for path in _FOLDER.glob("rollout-grpc-*"):
        if _NAME.fullmatch(path.name):
            flags = os.O_RDWR | os.O_NOFOLLOW
            with contextlib.suppress(OSError), open(os.open(path, flags), "rb") as file:
                # An empty one may be just about to be locked.
                if os.fstat(file.fileno()).st_size:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
