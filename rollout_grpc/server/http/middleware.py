"""The life of one HTTP request around its route: checks, body, disconnection, and failure."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator
from typing import TypeVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout_grpc.core.errors import OverloadedError
from rollout_grpc.core.limits import MAX_MESSAGE_BYTES
from rollout_grpc.server.http.admission import Admission
from rollout_grpc.server.http.errors import ErrorResponse, RequestError

T = TypeVar("T")

IDLE_TIMEOUT_SECONDS = 60.0
"""How long a client may stand still in the middle of a body, be it sending or reading."""
MAX_HELD_BYTES = 1 << 30
"""Of the bodies of open requests and of unread replies, in all."""
# Control requests are smaller, and get through however much is held.
_ALWAYS_ADMITTED_BYTES = 4096
_SAMPLING_PATHS = "/completions", "/generate", "/responses", "/messages"
_WRITE_BYTES = 256 << 10


class _ClientDisconnected(Exception):
    pass


class RequestMiddleware:
    """An ASGI app around another. Every exception of the inner one becomes an error reply."""

    def __init__(self, app: ASGIApp, admission: Admission) -> None:
        self._app, self._admission, self._held = app, admission, _BufferedBytes()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cycle = _RequestCycle(scope, receive, send, self._held)
        with contextlib.suppress(_ClientDisconnected), contextlib.closing(cycle):
            try:
                scope["episode"] = self._admission.admit_to_api(scope["path"], cycle.headers)
                async with self._admission.working():
                    await cycle.run(self._app)
            except _ClientDisconnected:
                raise
            except Exception as error:
                if episode := scope.get("episode"):
                    episode.failed(error)
                await cycle.fail(self._admission.failure(scope["path"], error))


class _BufferedBytes:
    bytes = 0

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.bytes += size
        try:
            yield
        finally:
            self.bytes -= size


class _RequestCycle:
    def __init__(self, scope: Scope, receive: Receive, send: Send, held: _BufferedBytes) -> None:
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        self._scope, self._receive, self._send, self._held = scope, receive, send, held
        self._body_bytes = 0
        self._started = self._streams = self._finished = False

    async def run(self, app: ASGIApp) -> None:
        """Cancels the app if the client goes away, which stops its samples."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": await self._read_body()})
        work = asyncio.ensure_future(app(self._scope, inbox.get, self._write))
        # After the body, the only message is that the client has gone or the reply is complete.
        gone = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done() or self._finished:
                await work
        finally:
            gone.cancel()
            if work.cancel():
                await asyncio.gather(work, return_exceptions=True)

    async def fail(self, failure: ErrorResponse) -> None:
        body = failure.body
        if not self._started:
            fields = failure.headers | {"content-length": str(len(body))}
            headers = [(name.encode(), value.encode()) for name, value in fields.items()]
            start = {"type": "http.response.start", "status": failure.status, "headers": headers}
            await self._write(start)
        elif self._streams and not self._finished:
            body = failure.event
        else:
            return
        await self._write({"type": "http.response.body", "body": body})

    def close(self) -> None:
        self._held.bytes -= self._body_bytes

    async def _read_body(self) -> bytes:
        declared = int(self.headers.get("content-length", 0))
        _check_size(declared)
        if declared or "transfer-encoding" in self.headers:
            self._check_type()
        parts, more = [], True
        while more:
            try:
                message = await _with_timeout(self._receive())
            except _ClientDisconnected:
                reason = f"The body stood still for {IDLE_TIMEOUT_SECONDS:g} s."
                raise RequestError(reason, status=408, code="deadline_exceeded") from None
            if message["type"] != "http.request":
                raise _ClientDisconnected
            parts.append(message.get("body", b""))
            more = message.get("more_body", False)
            self._body_bytes += len(parts[-1])
            self._held.bytes += len(parts[-1])
            _check_size(self._body_bytes)
            if self._held.bytes > MAX_HELD_BYTES and not self._is_light():
                raise OverloadedError(
                    f"The server holds {self._held.bytes / 1e6:,.0f} MB of requests and unread "
                    f"replies, and takes {MAX_HELD_BYTES / 1e6:,.0f} MB. Try again."
                )
        return b"".join(parts)

    def _is_light(self) -> bool:
        samples = self._scope["path"].endswith(_SAMPLING_PATHS)
        return self._body_bytes <= _ALWAYS_ADMITTED_BYTES and not samples

    def _check_type(self) -> None:
        """A web page can send a form or plain text to any address, but not JSON."""
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        encoding = self.headers.get("content-encoding", "identity").strip().lower()
        if media_type != "application/json" or encoding != "identity":
            raise RequestError(
                "The body must be uncompressed JSON, sent with Content-Type: application/json.",
                status=415,
            )

    async def _write(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await _with_timeout(self._send(message))
            content_type = dict(message["headers"]).get(b"content-type", b"")
            self._started, self._streams = True, content_type.startswith(b"text/event-stream")
            return
        # In parts, since the transport would buffer any amount for a client that does not read.
        body, more = message.get("body", b""), message.get("more_body", False)
        streams, self._streams = self._streams, self._streams and len(body) <= _WRITE_BYTES
        with self._held.holding(len(body)):
            for at in range(0, len(body) or 1, _WRITE_BYTES):
                follows = more or at + _WRITE_BYTES < len(body)
                part = {"body": body[at : at + _WRITE_BYTES], "more_body": follows}
                await _with_timeout(self._send({"type": "http.response.body", **part}))
        # An error event could not have followed half of another event.
        self._streams, self._finished = streams, not more


async def _with_timeout(step: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
            return await step
    except TimeoutError:
        raise _ClientDisconnected from None


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise RequestError(
            f"The body has at least {size:,} bytes, but the limit is {MAX_MESSAGE_BYTES:,}. "
            "Send less in one request.",
            status=413,
        )
