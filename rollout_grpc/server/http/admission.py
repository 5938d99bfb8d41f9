"""Which HTTP requests are admitted: by token, by host, and by the server's state."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping

from rollout_grpc.backend import Backend
from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import PermissionDeniedError, UnavailableError
from rollout_grpc.server.access import Access
from rollout_grpc.server.http.errors import ErrorResponse, RequestError

HEALTH_PATH = "/health"
_STOPPING = "The server is stopping."


class Admission:
    """Headers are given with their names in lower case."""

    def __init__(self, access: Access, hosts: Iterable[str] = ()) -> None:
        self.errors: Counter[str] = Counter()
        self._access = access
        self._hosts = {_name_in(host) for host in ("localhost", socket.gethostname(), *hosts)}
        self._backend: Backend | None = None
        self._stopping = False
        self._open: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()

    def allow_host(self, host: str) -> None:
        self._hosts.add(_name_in(host))

    def open(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def backend(self) -> Backend:
        if self._stopping or self._backend is None:
            raise UnavailableError(_STOPPING if self._stopping else "The model is still loading.")
        return self._backend

    def admit(self, path: str, headers: Mapping[str, str]) -> None:
        """The checks that every request passes before its body is read."""
        if path == HEALTH_PATH:
            # Anyone may ask, and bodies count against the memory that all requests share.
            if headers.get("content-length", "0") != "0" or "transfer-encoding" in headers:
                raise RequestError(f"{HEALTH_PATH} takes no body.")
            return
        # Browsers mark what a page makes them send, and a page cannot remove the marks.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise PermissionDeniedError("This server takes no requests from web pages.")
        self._access.check(headers.get("authorization"), write=False)
        # A page can point its own name at this machine, and then read replies as its own. It
        # cannot know a token.
        name = _name_in(headers.get("host", "localhost"))
        if not (self._access.guarded or name in self._hosts or _is_address(name)):
            raise PermissionDeniedError(
                f"This server does not answer to the name {quoted(name)}. Use its IP address, or "
                "start it with a token or with --http-allowed-host."
            )

    def admit_writer(self, headers: Mapping[str, str]) -> None:
        self._access.check(headers.get("authorization"), write=True)

    def failure(self, path: str, error: Exception) -> ErrorResponse:
        """Counts the error. A health check that says no has not failed."""
        failure = ErrorResponse.of(error)
        if path != HEALTH_PATH:
            self.errors[failure.code.upper()] += 1
        return failure

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """`drain` waits for the block, and ends it with an error if the grace runs out."""
        limit = asyncio.timeout(None)
        try:
            async with limit:
                if self._stopping:
                    raise UnavailableError(_STOPPING)
                self._open.add(limit)
                self._idle.clear()
                yield
        except TimeoutError:
            if limit.expired():
                raise UnavailableError(_STOPPING) from None
            raise
        finally:
            self._open.discard(limit)
            if not self._open:
                self._idle.set()

    async def drain(self, grace: float) -> None:
        self._stopping = True
        for limit in self._open:
            if not limit.expired():
                limit.reschedule(asyncio.get_running_loop().time() + grace)
        if self._open:
            await self._idle.wait()


def _name_in(host: str) -> str:
    host = host.strip().lower()
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0].removesuffix(".") if host.count(":") < 2 else host


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
