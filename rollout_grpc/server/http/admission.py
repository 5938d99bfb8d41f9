"""Which HTTP requests are admitted: by token, by host, and by the server's state."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from rollout_grpc.backend import Backend
from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.chat import Conversation
from rollout_grpc.core.errors import PermissionDeniedError, UnauthenticatedError, UnavailableError
from rollout_grpc.episodes.store import KEY_PATTERN, EpisodeStore
from rollout_grpc.server.access import Access
from rollout_grpc.server.http.errors import ErrorResponse, RequestError

T = TypeVar("T")

HEALTH_PATH = "/health"
EPISODES_PATH = "/episodes/"
_STOPPING = "The server is stopping."


class Admission:
    """Headers are given with their names in lower case."""

    def __init__(self, access: Access, hosts: Iterable[str] = ()) -> None:
        self.errors: Counter[str] = Counter()
        self.episodes = EpisodeStore()
        self.only_episodes = False
        """The operator has not asked for the HTTP API."""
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

    def admit_to_api(self, path: str, headers: Mapping[str, str]) -> Conversation | None:
        """Like `admit`, but under an episode's path it takes that episode's key, and no other."""
        if path.startswith(EPISODES_PATH):
            _refuse_web_pages(headers)
            id = path.removeprefix(EPISODES_PATH).partition("/")[0]
            return _with_any_key(headers, partial(self.episodes.find, id))
        if self.only_episodes and path != HEALTH_PATH:
            raise RequestError(
                "This port serves only episodes, each at its own base URL. For the whole HTTP "
                "API, start the server with --http-port.",
                status=404,
                code="not_found",
            )
        self.admit(path, headers)
        return None

    def admit(self, path: str, headers: Mapping[str, str]) -> None:
        """The checks that every request passes before its body is read."""
        if path == HEALTH_PATH:
            # Anyone may ask, and bodies count against the memory that all requests share.
            if headers.get("content-length", "0") != "0" or "transfer-encoding" in headers:
                raise RequestError(f"{HEALTH_PATH} takes no body.")
            return
        _refuse_web_pages(headers)
        # On a server without a token the call would succeed, and be in no record.
        if any(map(KEY_PATTERN.fullmatch, _keys(headers))):
            raise PermissionDeniedError(
                "This is an episode's key, which works only at that episode's base URL."
            )
        _with_any_key(headers, partial(self._check_token, write=False))
        # A page can point its own name at this machine, and then read replies as its own. It
        # cannot know a token.
        name = _name_in(headers.get("host", "localhost"))
        if not (self._access.guarded or name in self._hosts or _is_address(name)):
            raise PermissionDeniedError(
                f"This server does not answer to the name {quoted(name)}. Use its IP address, or "
                "start it with a token or with --http-allowed-host."
            )

    def admit_writer(self, headers: Mapping[str, str]) -> None:
        _with_any_key(headers, partial(self._check_token, write=True))

    def _check_token(self, token: str, *, write: bool) -> None:
        self._access.check(f"Bearer {token}", write=write)

    def failure(self, path: str, error: Exception) -> ErrorResponse:
        """Counts the error. A health check that says no has not failed."""
        failure = ErrorResponse.of(error, path)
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


def _refuse_web_pages(headers: Mapping[str, str]) -> None:
    """Browsers mark what a page makes them send, and a page cannot remove the marks."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise PermissionDeniedError("This server takes no requests from web pages.")


def _keys(headers: Mapping[str, str]) -> list[str]:
    """As OpenAI's clients send one, and as Anthropic's do."""
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [key.strip() for key in given if key.strip()]


def _with_any_key(headers: Mapping[str, str], check: Callable[[str], T]) -> T:
    """A client may fill the other header from its environment."""
    *others, last = _keys(headers) or [""]
    for key in others:
        with contextlib.suppress(UnauthenticatedError):
            return check(key)
    return check(last)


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
