"""Only the main process talks to a server. The others learn how that went."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch.distributed as dist

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The main process has limits of its own for whatever it waits for, and reports when one runs out.
_NO_TIMEOUT = timedelta(days=21)


class MainProcessError(RuntimeError):
    """What the other ranks raise, in place of waiting for ever, when the main one has failed."""


class Ranks:
    """`together` is work that needs every rank, and that only the main one can see the need for."""

    def __init__(self, together: Callable[[], None]) -> None:
        self._together = together
        self._thread = threading.local()

    @property
    def is_main(self) -> bool:
        return not dist.is_initialized() or dist.get_rank() == 0

    @property
    def count(self) -> int:
        return 1 if getattr(self._thread, "alone", False) else self._world_size()

    @property
    def group(self) -> dist.ProcessGroup | None:
        """All ranks, if there are several and torch.distributed knows them."""
        return (
            _waiting_group(dist.group.WORLD) if self.count > 1 and dist.is_initialized() else None
        )

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Inside this, the calling thread of the main process acts as if there were no other."""
        self._thread.alone = True
        try:
            yield
        finally:
            self._thread.alone = False

    def on_main(self, work: Callable[[], T]) -> T:
        """Every rank calls this, and gets the main one's result. `work` may call `run_together`."""
        if not self.is_main:
            return self._wait_for_main()  # type: ignore[no-any-return]
        try:
            result = work()
        except Exception as error:
            reason = f"The main process failed with {type(error).__name__}: {error}"
            if self.count > 1:  # A rank that is in the middle of a gather never hears it.
                logger.error("%s", reason)
            self._broadcast("error", reason)
            raise
        self._broadcast("result", result)
        return result

    def run_together(self) -> None:
        self._broadcast("together")
        self._together()

    def gather(self, value: T) -> list[T]:
        """Every rank calls this, and gets the value of each."""
        return self._all_gather(value) if self.count > 1 else [value]

    def _wait_for_main(self) -> Any:
        while True:
            kind, value = self._broadcast()
            if kind == "result":
                return value
            if kind == "error":
                raise MainProcessError(value)
            # The main process reports such a failure once more, when it ends `work`.
            with suppress(MainProcessError):
                self._together()

    def _broadcast(self, kind: str = "", value: object = None) -> tuple[str, Any]:
        message: list[Any] = [kind, value]
        if self.count > 1:
            self._broadcast_list(message)
        return message[0], message[1]

    # For ranks that torch.distributed does not know

    def _world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    def _all_gather(self, value: T) -> list[T]:
        values = [value] * self.count
        dist.all_gather_object(values, value, _waiting_group(dist.group.WORLD))
        return values

    def _broadcast_list(self, message: list[Any]) -> None:
        dist.broadcast_object_list(message, 0, _waiting_group(dist.group.WORLD))


@lru_cache(maxsize=1)
def _waiting_group(_world: object) -> Any:
    """The default group gives up after 30 minutes, and a batch of long samples takes longer."""
    return dist.new_group(timeout=_NO_TIMEOUT)
