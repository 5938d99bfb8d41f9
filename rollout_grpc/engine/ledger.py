"""Whose turn it is to change the weights, and which updates have been committed."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import ConflictError, RolloutError
from rollout_grpc.core.info import UpdateTotals
from rollout_grpc.core.weights import Batch, WeightUpdate

_log = logging.getLogger(__name__)
# A sender that has just died or given up holds the turn until the server has heard of it.
_TURN_GRACE_SECONDS = 1.0
_REMEMBERED_COMMITS = 256


class Turn:
    """Held with `async with`, by one at a time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def __aenter__(self) -> None:
        try:
            async with asyncio.timeout(_TURN_GRACE_SECONDS):
                await self._lock.acquire()
        except TimeoutError:
            raise ConflictError(
                "Another weight update is under way, and the server takes one at a time. "
                "Try again when it has ended, and send updates from one process only."
            ) from None

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class Ledger:
    """Counts and logs the commits, and keeps their replies for senders that lost them."""

    def __init__(self) -> None:
        self.totals = UpdateTotals()
        self._replies: dict[str, WeightUpdate] = {}

    def repeat(self, update_id: str) -> "RepeatedUpdate | None":
        reply = self._replies.get(update_id)
        return RepeatedUpdate(reply) if reply else None

    def record(self, update_id: str, reply: WeightUpdate, seconds: float) -> None:
        if update_id:
            self._replies[update_id] = reply
            if len(self._replies) > _REMEMBERED_COMMITS:
                del self._replies[next(iter(self._replies))]
        self.totals = UpdateTotals(
            count=self.totals.count + 1,
            bytes_received=self.totals.bytes_received + reply.bytes_received,
            seconds=self.totals.seconds + seconds,
            stall_seconds=self.totals.stall_seconds + reply.stall_seconds,
        )
        _log.info(
            "Serving version %d of %s: %.1f MB in %.2f s, generation stalled for %.1f ms",
            reply.policy_version,
            f"the adapter {quoted(reply.adapter)}" if reply.adapter else "the weights",
            reply.bytes_received / 1e6,
            seconds,
            reply.stall_seconds * 1e3,
        )

    def forget_replies(self) -> None:
        """For when the weights are lost: an update that comes again must then be applied again."""
        self._replies.clear()

    @contextlib.contextmanager
    def logging_failure(self) -> Iterator[None]:
        try:
            yield
        except RolloutError as error:
            _log.warning("An update failed: %s", error)
            raise
        except asyncio.CancelledError:
            _log.warning("An update's sender went away.")
            raise


class RepeatedUpdate:
    """An `OpenUpdate` whose commit has been made already."""

    def __init__(self, reply: WeightUpdate) -> None:
        self._reply = reply

    async def write(self, batch: Batch) -> None:
        pass

    async def prepare(self) -> None:
        pass

    async def commit(self) -> WeightUpdate:
        return self._reply
