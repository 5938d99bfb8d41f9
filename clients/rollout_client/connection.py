"""One server: how to reach it, how long to wait for it, and what its failures mean."""

import asyncio
import math
import threading
from typing import TYPE_CHECKING
from urllib.parse import quote

import grpc

from rollout_client.address import parse_address
from rollout_grpc.core import errors
from rollout_grpc.core.checks import check_count, check_real
from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceStub
from rollout_grpc.wire.channel_options import CHANNEL_OPTIONS
from rollout_grpc.wire.statuses import error_from_status

if TYPE_CHECKING:
    from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceAsyncStub

DEFAULT_TIMEOUT = 600.0
DEFAULT_RETRIES = 4

# gRPC's words for a peer that answered its preface with something other than HTTP/2.
_NOT_HTTP2 = ("http1.x server", "Failed parsing HTTP/2", "Expected SETTINGS frame")


class Connection:
    """Safe to share between threads. Channels open on first use, and a pickled copy has its own."""

    def __init__(
        self, address: str, *, timeout: float = DEFAULT_TIMEOUT, retries: int = DEFAULT_RETRIES
    ) -> None:
        check_count("retries", retries)
        _check_timeout(timeout)
        self.address = parse_address(address)
        self.timeout = timeout
        self.retries = retries
        self.metadata: tuple[tuple[str, str], ...] = ()
        """Sent with every call."""
        self._lock = threading.Lock()
        self._closed = False
        self._channel: grpc.Channel | None = None
        self._stub: RolloutServiceStub | None = None
        self._aio: dict[
            asyncio.AbstractEventLoop, tuple[grpc.aio.Channel, RolloutServiceAsyncStub]
        ] = {}

    def __getstate__(self) -> tuple[str, float, int]:
        return self.address, self.timeout, self.retries

    def __setstate__(self, state: tuple[str, float, int]) -> None:
        address, timeout, retries = state
        Connection.__init__(self, address, timeout=timeout, retries=retries)

    @property
    def channel(self) -> grpc.Channel:
        with self._lock:
            self.check_open()
            if self._channel is None:
                self._channel = grpc.insecure_channel(self._target, CHANNEL_OPTIONS)
            return self._channel

    @property
    def stub(self) -> RolloutServiceStub:
        self.check_open()
        if self._stub is None:
            self._stub = RolloutServiceStub(self.channel)
        return self._stub

    @property
    def aio_stub(self) -> "RolloutServiceAsyncStub":
        """A stub on the running loop's channel. One made on another loop would hang."""
        loop = asyncio.get_running_loop()
        with self._lock:
            self.check_open()
            if loop not in self._aio:
                self._aio = {old: pair for old, pair in self._aio.items() if not old.is_closed()}
                channel = grpc.aio.insecure_channel(self._target, CHANNEL_OPTIONS)
                self._aio[loop] = channel, RolloutServiceStub(channel)
            return self._aio[loop][1]

    @property
    def _target(self) -> str:
        # gRPC reads its target as a URI, in which a socket path's "%", "?" and "#" are syntax.
        return quote(self.address, safe="/:[]")

    def seconds(self, timeout: float | None) -> float | None:
        """A call's `timeout` as gRPC takes it: the default for None, and None for no limit."""
        if timeout is None:
            timeout = self.timeout
        _check_timeout(timeout)
        # gRPC overflows on a deadline centuries away, and then fails the call at once.
        return None if timeout > 1e9 else float(timeout)

    def error(self, cause: grpc.RpcError, doing: str = "") -> errors.RolloutError:
        """Our exception for a failed call. `doing` completes "... while", as in "sampling"."""
        code, details = cause.code(), cause.details() or ""
        server = f"The server at {self.address}"
        during = f" while {doing}" if doing else ""
        if self._closed:
            return self._closed_error()
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.DeadlineExceededError(
                f"{server} ran past the timeout{during}. If it is only busy, raise the timeout."
            )
        if code is grpc.StatusCode.UNAVAILABLE and any(sign in details for sign in _NOT_HTTP2):
            return errors.InvalidRequestError(
                f"{server} does not speak gRPC; this looks like an HTTP port. "
                "Use the address in the server's 'Listening on' line."
            )
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return errors.UnavailableError(f"{server} was unavailable{during}: {details}")
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return errors.PreconditionError(
                f"{server} is not a rollout server, or is older than this client: {details}"
            )
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return errors.InvalidRequestError(f"{details}. Send less in one call.")
        return error_from_status(code, details)

    def check_open(self) -> None:
        if self._closed:
            raise self._closed_error()

    def _closed_error(self) -> errors.RolloutError:
        return errors.PreconditionError(f"The client of {self.address} is closed. Make a new one.")

    def close(self) -> None:
        """Cancels the blocking calls that are under way."""
        with self._lock:
            self._closed = True
        if self._channel is not None:
            self._channel.close()

    async def aclose(self) -> None:
        """Cancels the running loop's calls too."""
        self.close()
        opened, self._aio = self._aio, {}
        if pair := opened.get(asyncio.get_running_loop()):
            await pair[0].close(None)


def _check_timeout(timeout: float) -> None:
    if timeout != math.inf:
        check_real("timeout", timeout, allow_zero=False)
