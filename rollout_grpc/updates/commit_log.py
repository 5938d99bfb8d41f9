"""The lock that admits one update at a time, and the log of those that were committed."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Iterator

from rollout_grpc.core.catalog import quoted, unwrap
from rollout_grpc.core.errors import ConflictError, InvalidRequestError, RolloutError
from rollout_grpc.core.info import UpdateTotals
from rollout_grpc.core.weights import Batch, Manifest, TensorSpec, WeightUpdate

_log = logging.getLogger(__name__)
# A sender that has just died or given up holds the lock until the server has heard of it.
_LOCK_GRACE_SECONDS = 1.0
_REMEMBERED_COMMITS = 256


class UpdateLock:
    """Held with `async with`, by one at a time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def __aenter__(self) -> None:
        try:
            async with asyncio.timeout(_LOCK_GRACE_SECONDS):
                await self._lock.acquire()
        except TimeoutError:
            raise ConflictError(
                "Another weight update is under way, and the server takes one at a time. "
                "Try again when it has ended, and give the ranks of one trainer a group."
            ) from None

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class LogEntry:
    """When an update began, and what tells it from another with the same `update_id`."""

    def __init__(self, manifest: Manifest) -> None:
        self.update_id, self.policy_version = manifest.update_id, manifest.policy_version
        self.adapter = manifest.adapter.name if manifest.adapter else ""
        self.began = time.perf_counter()
        self.names = 0
        """A hash of the tensors' names, in any order. 0 while there are none."""
        self.declare(manifest.tensors)

    def declare(self, tensors: Iterable[TensorSpec]) -> None:
        # A tensor counts once, by its first slice, however it is shared out.
        firsts = (t for t in tensors if not (t.slice and any(t.slice.offsets)))
        self.names += sum(hash(unwrap(tensor.name)) for tensor in firsts)


class CommitLog:
    """Counts and logs the commits, and keeps their replies for senders that lost them."""

    def __init__(self) -> None:
        self.totals = UpdateTotals()
        self._replies: dict[str, tuple[LogEntry, WeightUpdate]] = {}

    def repeat(self, entry: LogEntry) -> "RepeatedUpdate | None":
        earlier = self._replies.get(entry.update_id)
        return earlier and RepeatedUpdate(entry, *earlier)

    def record(self, entry: LogEntry, reply: WeightUpdate) -> None:
        seconds = time.perf_counter() - entry.began
        if entry.update_id:
            self._replies[entry.update_id] = entry, reply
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
            _target(reply.adapter),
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
    """An `OpenUpdate` whose id has been committed already. It refuses to be another update."""

    def __init__(self, entry: LogEntry, first: LogEntry, reply: WeightUpdate) -> None:
        self._entry, self._first, self._reply = entry, first, reply
        if entry.adapter != first.adapter:
            raise self._refusal(f"was for {_target(first.adapter)}")
        if entry.policy_version not in (first.policy_version, reply.policy_version):
            raise self._refusal(f"made version {reply.policy_version}")

    async def write(self, batch: Batch) -> None:
        self._entry.declare(batch.tensors)

    async def prepare(self) -> None:
        # A sender that lost its reply asks for it with no tensors.
        if self._entry.names not in (0, self._first.names):
            raise self._refusal("had other tensors")

    async def commit(self) -> WeightUpdate:
        await self.prepare()
        return self._reply

    def _refusal(self, difference: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"The update_id {quoted(self._first.update_id)} belongs to an earlier update, which "
            f"{difference}. Give each update an id of its own, or leave update_id out.",
            "update_id",
        )


def _target(adapter: str) -> str:
    return f"the adapter {quoted(adapter)}" if adapter else "the weights"
