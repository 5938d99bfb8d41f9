"""Joins the calls of several senders into the one update that a backend sees."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import fields, replace

from rollout_grpc.backend import OpenUpdate, Weights
from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import (
    ConflictError,
    CorruptUpdateError,
    InvalidRequestError,
    RolloutError,
    UnavailableError,
)
from rollout_grpc.core.weights import Batch, Manifest, WeightUpdate

JOIN_SECONDS = 60.0


class Senders:
    """Sender 0's call opens an update, holds its turn and commits it. The others join it."""

    def __init__(self) -> None:
        self._open: _JointUpdate | None = None

    @contextlib.asynccontextmanager
    async def begin(
        self, weights: Weights, manifest: Manifest, sender: int
    ) -> AsyncIterator[OpenUpdate]:
        """One sender's view. If any leaves before the commit, all the others get an error."""
        if sender >= manifest.senders:
            raise InvalidRequestError(
                f"sender is {sender}, but must be below senders, {manifest.senders}.", "sender"
            )
        if manifest.senders == 1:
            async with weights.begin(manifest) as update:
                yield update
            return
        shared = replace(manifest, tensors=())
        async with contextlib.AsyncExitStack() as stack:
            if sender == 0:
                update = await stack.enter_async_context(weights.begin(shared))
                self._open = _JointUpdate(shared, update)
                stack.callback(self._close, self._open)
            if self._open is None or self._open.manifest.update_id != manifest.update_id:
                raise ConflictError(
                    f"No update {quoted(manifest.update_id)} is open for sender {sender} to join. "
                    "It has failed, or sender 0 has not had its response headers yet."
                )
            own = await stack.enter_async_context(self._open.join(shared, sender))
            await own.write(Batch(manifest.tensors))
            yield own

    def _close(self, update: "_JointUpdate") -> None:
        update.deadline.cancel()
        self._open = None


class _JointUpdate:
    def __init__(self, manifest: Manifest, update: OpenUpdate) -> None:
        self.manifest, self._update = manifest, update
        self._writing = asyncio.Lock()
        self._joined: set[int] = set()
        self._scopes: dict[int, asyncio.Timeout] = {}
        self._finished: set[int] = set()
        self._all_finished = asyncio.Event()
        self._failure: tuple[type[RolloutError], str] | None = None
        loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[WeightUpdate] = loop.create_future()
        self.deadline = loop.call_later(JOIN_SECONDS, self._check_all_joined)

    @contextlib.asynccontextmanager
    async def join(self, manifest: Manifest, sender: int) -> AsyncIterator[OpenUpdate]:
        try:
            self._check_new(manifest, sender)
            self._joined.add(sender)
            # Another's failure makes this run out, wherever the call is waiting.
            async with asyncio.timeout(None) as self._scopes[sender]:
                try:
                    yield _Sender(self, sender)
                finally:
                    del self._scopes[sender]
        except BaseException as error:
            if isinstance(error, TimeoutError):
                self._raise_failure()
            self._lose(sender, error)
            raise

    async def write(self, batch: Batch) -> None:
        async with self._writing:
            self._raise_failure()
            try:
                await self._update.write(batch)
            except Exception as error:
                # The sender's call would notice only with its next message.
                self._lose(batch.sender, error)
                raise

    async def finish(self, sender: int) -> None:
        self._finished.add(sender)
        if len(self._finished) == self.manifest.senders and not self._failure:
            self._all_finished.set()
        await self._all_finished.wait()
        if sender == 0:
            await self._update.prepare()

    async def commit(self, sender: int) -> WeightUpdate:
        await self.finish(sender)
        if sender == 0:
            self._reply.set_result(await self._update.commit())
        return await asyncio.shield(self._reply)

    def _check_new(self, manifest: Manifest, sender: int) -> None:
        self._raise_failure()
        if sender in self._joined:
            raise InvalidRequestError(f"Two calls say that they are sender {sender}.", "sender")
        for name in (field.name for field in fields(Manifest)):
            if getattr(manifest, name) != getattr(self.manifest, name):
                raise InvalidRequestError(
                    f"Senders 0 and {sender} differ in {name}. Give all the same options.", name
                )

    def _check_all_joined(self) -> None:
        if absent := sorted(set(range(self.manifest.senders)) - self._joined):
            self._fail(
                ConflictError,
                f"{len(absent):,} of the {self.manifest.senders:,} senders did not join within "
                f"{JOIN_SECONDS:g} s, sender {absent[0]} among them. Nothing was committed.",
            )

    def _lose(self, sender: int, error: BaseException) -> None:
        who = f"Sender {sender} of {self.manifest.senders}"
        committing = self._all_finished.is_set()
        if self._reply.done() or (committing and sender):
            return
        if isinstance(error, RolloutError):
            self._fail(type(error), str(error) if committing else f"{who}: {error}")
        elif committing:
            self._fail(UnavailableError, f"{who} went away during the commit.")
        else:
            self._fail(CorruptUpdateError, f"{who} went away. Nothing was committed.")

    def _fail(self, kind: type[RolloutError], text: str) -> None:
        if not self._failure:
            self._failure = kind, text
            for scope in self._scopes.values():
                scope.reschedule(0)

    def _raise_failure(self) -> None:
        if self._failure:
            kind, text = self._failure
            raise kind(text) from None


class _Sender:
    """Implements `OpenUpdate`."""

    def __init__(self, update: _JointUpdate, sender: int) -> None:
        self._update, self._sender = update, sender

    async def write(self, batch: Batch) -> None:
        await self._update.write(replace(batch, sender=self._sender))

    async def prepare(self) -> None:
        await self._update.finish(self._sender)

    async def commit(self) -> WeightUpdate:
        return await self._update.commit(self._sender)
