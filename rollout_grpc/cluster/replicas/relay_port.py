"""A replica's port for an update's batches. It passes each one on, and then stages it."""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any

import grpc

from rollout_grpc.cluster.replicas.certificate import Certificate
from rollout_grpc.core.errors import (
    InvalidRequestError,
    RolloutError,
    ServerError,
    UnauthenticatedError,
    UnavailableError,
)
from rollout_grpc.core.relay import Relay
from rollout_grpc.core.weights import Batch, TensorSpec
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.channel_options import SERVER_OPTIONS
from rollout_grpc.wire.chunks import MAX_BATCH_ENTRIES, batch_from_message, parse_bounded_request
from rollout_grpc.wire.relay import FIRST_HEADER, METHOD, SENDER_HEADER, SERVICE, RelayWriter
from rollout_grpc.wire.statuses import error_to_status

_log = logging.getLogger(__name__)


class RelayedUpdate:
    """The part of one update that comes through the port of the replica at `position`."""

    def __init__(
        self, relay: Relay, position: int, senders: int, write: Callable[[Batch], Awaitable[None]]
    ) -> None:
        self.relay, self.position, self.senders = relay, position, senders
        self.tensors: list[TensorSpec] = []
        self.failure: RolloutError | None = None
        """The first, after which nothing more is staged."""
        self._write, self._writing = write, asyncio.Lock()
        self._streams: dict[int, _SenderStream] = {}

    def stream(self, sender: int) -> "_SenderStream":
        if sender not in self._streams:
            self._streams[sender] = _SenderStream(self, sender)
        return self._streams[sender]

    async def write(self, message: bytes, sender: int) -> None:
        async with self._writing:
            try:
                if not self.failure:
                    await self._write(batch := replace(_batch_of(message), sender=sender))
                    self.tensors += batch.tensors
            except RolloutError as error:
                self.failure = error
            except Exception as error:
                _log.exception("A relayed batch failed")
                self.failure = ServerError(f"A batch failed on a replica: {error!r}")

    def close(self) -> dict[int, int] | None:
        """Takes no more. Returns how many batches each sender gave, if all of those are staged."""
        streams = self._streams
        for stream in streams.values():
            stream.close()
        is_staged = all(stream.staged == stream.received for stream in streams.values())
        return {n: s.staged for n, s in streams.items() if s.staged} if is_staged else None


class _SenderStream:
    """One sender's batches. They may come over several calls, if a replica before is lost."""

    def __init__(self, update: RelayedUpdate, sender: int) -> None:
        self.received = self.staged = 0
        self._update, self._sender = update, sender
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._error: RolloutError | None = None
        self._waiting: asyncio.Queue[bytes] = asyncio.Queue()
        self._is_last = update.position + 1 == len(update.relay.addresses)
        self._onward = RelayWriter(update.relay, update.position + 1, sender, self._notify_soon)
        # Not a call's task, which would be cancelled in the middle of a batch.
        self._staging = asyncio.create_task(self._stage())

    async def take(self, number: int, messages: AsyncIterator[bytes]) -> None:
        """`number` is that of the first message. Those that it has had already are dropped."""
        window = self._update.relay.window
        async for message in messages:
            while self.received - self._confirmed >= window and not self._error:
                await self._changed.wait()
            if self._error:
                return
            if number == self.received:
                self._onward.send(message)
                self._waiting.put_nowait(message)
                self.received += 1
            number += 1

    async def confirmations(self) -> AsyncIterator[int]:
        """The first says that all the replicas that follow have answered. It ends by raising."""
        onward, told = self._onward, None
        while True:
            changed = self._changed
            if error := self._error or onward.refusal:
                raise error
            if not (onward.opened or self._is_last):
                if onward.lost:
                    raise UnavailableError(onward.lost)
            elif told != self._confirmed:
                yield (told := self._confirmed)
            await changed.wait()

    def close(self) -> None:
        self._fail(UnavailableError("The update has ended."))
        self._staging.cancel()
        self._onward.close()

    @property
    def _confirmed(self) -> int:
        return self.staged if self._onward.lost else min(self.staged, self._onward.confirmed)

    async def _stage(self) -> None:
        while True:
            await self._update.write(await self._waiting.get(), self._sender)
            if self._update.failure:
                return self._fail(self._update.failure)
            self.staged += 1
            self._notify()

    def _fail(self, error: RolloutError) -> None:
        self._error = self._error or error
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _notify_soon(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self._notify)


class RelayPort:
    """It serves `RelayWeights` alone, and only to the holder of the open update's ticket."""

    def __init__(self, ip: str) -> None:
        self.update: RelayedUpdate | None = None
        self._host = f"[{ip}]" if ":" in ip else ip
        self._servers: dict[Certificate | None, tuple[grpc.aio.Server, int]] = {}

    async def listen(self, certificate: Certificate | None) -> str:
        """On a free port, for as long as the replica lives. Returns the address."""
        if certificate not in self._servers:
            server = grpc.aio.server(options=SERVER_OPTIONS)
            handler: Any = grpc.stream_stream_rpc_method_handler(self._serve)
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler})]
            )
            if certificate:
                credentials = grpc.ssl_server_credentials([(certificate.key, certificate.pem)])
                port = server.add_secure_port(f"{self._host}:0", credentials)
            else:
                port = server.add_insecure_port(f"{self._host}:0")
            await server.start()
            self._servers[certificate] = server, port
        return f"{self._host}:{self._servers[certificate][1]}"

    def end_update(self) -> None:
        update, self.update = self.update, None
        if update:
            update.close()

    async def close(self) -> None:
        for server, _ in self._servers.values():
            await server.stop(None)
        self.end_update()

    async def _serve(
        self, messages: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        try:
            stream, first = self._admit(dict(context.invocation_metadata() or ()))
            taking = asyncio.create_task(stream.take(first, messages))
            try:
                async for count in stream.confirmations():
                    reply = pb.RelayWeightsResponse(confirmed_batches=count)
                    await context.write(reply.SerializeToString())
            finally:
                taking.cancel()
        except RolloutError as error:
            await context.abort_with_status(error_to_status(error))
        except grpc.aio.InternalError:
            pass  # The caller has hung up.

    def _admit(self, headers: dict[str, Any]) -> tuple[_SenderStream, int]:
        update, given = self.update, str(headers.get("authorization")).encode()
        if not (update and hmac.compare_digest(given, f"Bearer {update.relay.ticket}".encode())):
            raise UnauthenticatedError("That is not the ticket of an open update.")
        sender, first = (_number(headers, name) for name in (SENDER_HEADER, FIRST_HEADER))
        if sender >= update.senders:
            raise InvalidRequestError(f"{SENDER_HEADER} must be below senders, {update.senders}.")
        stream = update.stream(sender)
        if first > stream.received:
            raise UnavailableError(f"It has missed the batches from {stream.received} on.")
        return stream, first


def _batch_of(message: bytes) -> Batch:
    request, data = parse_bounded_request(message, MAX_BATCH_ENTRIES)
    if not request.HasField("batch") or request.batch.HasField("slot"):
        raise InvalidRequestError("A relay takes only batches that hold their own data.")
    return batch_from_message(request.batch, data or memoryview(request.batch.data))


def _number(headers: dict[str, Any], name: str) -> int:
    text = str(headers.get(name, "0"))
    if not (text.isdecimal() and len(text) < 20):
        raise InvalidRequestError(f"The header {name} must be a whole number.")
    return int(text)
