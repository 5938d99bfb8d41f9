"""A port that serves only metrics and health, and needs no web framework.

prometheus-client's own server would run on threads, and knows no tokens.
"""

import asyncio
import contextlib
import http.client
import io
from http import HTTPStatus

from rollout_grpc.server import metrics
from rollout_grpc.server.http.admission import HEALTH_PATH, Admission
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.listener import Listener

_TIMEOUT_SECONDS = 10.0


class MetricsPort:
    """Answers one request per connection."""

    def __init__(self, admission: Admission, source: metrics.Metrics) -> None:
        self._admission, self._metrics = admission, source
        self._servers: list[asyncio.Server] = []

    async def start(self, listener: Listener) -> None:
        for bound in listener.sockets:
            self._servers.append(
                await asyncio.start_server(self._handle, sock=bound, ssl=listener.ssl)
            )

    async def stop(self) -> None:
        for server in self._servers:
            server.close()

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        broken = OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*broken):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                status, headers, body = await self._answer(await reader.readuntil(b"\r\n\r\n"))
                headers |= {"content-length": str(len(body)), "connection": "close"}
                lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"]
                lines += [f"{name}: {value}" for name, value in headers.items()]
                writer.write("\r\n".join([*lines, "", ""]).encode() + body)
                await writer.drain()

    async def _answer(self, head: bytes) -> tuple[int, dict[str, str], bytes]:
        path = ""
        try:
            method, path, headers = _parse(head)
            self._admission.admit(path, headers)
            if method != "GET" or path not in ("/metrics", HEALTH_PATH):
                raise RequestError(
                    "This port serves only GET /metrics and /health. For more, use --http-port.",
                    status=404,
                    code="not_found",
                )
            backend = self._admission.backend
            body = b"" if path == HEALTH_PATH else self._metrics.render(await backend.info())
            return 200, {"content-type": metrics.CONTENT_TYPE}, body
        except Exception as error:
            failure = self._admission.failure(path, error)
            return failure.status, failure.headers, failure.body


def _parse(head: bytes) -> tuple[str, str, dict[str, str]]:
    lines = io.BytesIO(head)
    try:
        method, target, _ = lines.readline().decode("latin-1").split()
        headers = http.client.parse_headers(lines)
    except (ValueError, http.client.HTTPException):
        raise RequestError("The request is not HTTP/1.") from None
    return method, target.partition("?")[0], {k.lower(): str(v) for k, v in headers.items()}
