"""How other threads get work onto the engine's thread."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from rollout_grpc.core.errors import RolloutError, ServerError

T = TypeVar("T")


class Commands:
    """Whatever is accepted is run, even if the engine stops first. After that, nothing is."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._gate = threading.Lock()
        self._closed: RolloutError | None = None

    @property
    def closed(self) -> bool:
        return self._closed is not None

    def send(self, command: Callable[[], object]) -> None:
        with self._gate:
            if self.closed:
                raise self.reason()
            self._queue.put(command)

    def offer(self, command: Callable[[], object] = lambda: None) -> None:
        """For a command that means nothing to an engine that has stopped."""
        with contextlib.suppress(RolloutError):
            self.send(command)

    def call(self, work: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        self.send(lambda: settle(result, work))
        return result

    def close(self, reason: RolloutError) -> None:
        with self._gate:
            self._closed = self._closed or reason
            self._queue.put(lambda: None)

    def reason(self) -> RolloutError:
        """A new instance each time, since every raise adds to an exception's traceback."""
        assert self._closed is not None
        return type(self._closed)(*self._closed.args)

    def run_pending(self) -> None:
        # Only those that are here already, so that a stream of arrivals cannot hold up the step.
        for _ in range(self._queue.qsize()):
            self._queue.get()()

    def run_next(self, timeout: float | None) -> None:
        try:
            command = self._queue.get(timeout=timeout)
        except queue.Empty:
            return
        command()


def settle(result: Future[T], work: Callable[[], T]) -> None:
    """Runs `work`, unless `result` was cancelled. Any failure but a refusal is also raised."""
    if not result.set_running_or_notify_cancel():
        return
    try:
        result.set_result(work())
    except RolloutError as refusal:
        result.set_exception(refusal)
    except BaseException as error:
        result.set_exception(ServerError(f"The engine has failed: {error!r}"))
        raise
