"""One server: how to reach it, how long to wait for it, and what its failures mean."""

import asyncio
import math
import threading
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import grpc

from rollout_client.address import TLS_PREFIX, parse_address
from rollout_client.failures import explain
from rollout_client.security import Tls, channel_credentials, choose_tls, choose_token
from rollout_grpc.core import errors
from rollout_grpc.core.checks import check_count, check_real
from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceStub
from rollout_grpc.wire.channel_options import CHANNEL_OPTIONS

if TYPE_CHECKING:
    from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceAsyncStub

DEFAULT_TIMEOUT = 600.0
DEFAULT_RETRIES = 4


class Connection:
    """Safe to share between threads. Channels open on first use, and a pickled copy has its own."""

    def __init__(
        self,
        address: str,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = DEFAULT_RETRIES,
        token: str | None = None,
        tls: Tls | bool | None = None,
    ) -> None:
        check_count("retries", retries)
        _check_timeout(timeout)
        self.address = parse_address(address)
        self.timeout = timeout
        self.retries = retries
        self._token = choose_token(token)
        self._tls = choose_tls(tls, self.address)
        self.uses_tls = bool(self._tls)
        self._credentials = self._tls and channel_credentials(self._tls)
        self.metadata = (("authorization", f"Bearer {self._token}"),) if self._token else ()
        """Sent with every call."""
        self._lock = threading.Lock()
        self._closed = False
        self._channel: grpc.Channel | None = None
        self._stub: RolloutServiceStub | None = None
        self._aio: dict[
            asyncio.AbstractEventLoop, tuple[grpc.aio.Channel, RolloutServiceAsyncStub]
        ] = {}

    def __getstate__(self) -> dict[str, Any]:
        settings = {"address": self.address, "timeout": self.timeout, "retries": self.retries}
        return settings | {"token": self._token, "tls": self._tls or False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Connection.__init__(self, **state)

    @property
    def channel(self) -> grpc.Channel:
        with self._lock:
            self.check_open()
            if self._channel is None:
                self._channel = self._open(grpc)
            return self._channel

    @property
    def stub(self) -> RolloutServiceStub:
        self.check_open()
        if self._stub is None:
            self._stub = RolloutServiceStub(self.channel)
        return self._stub

    @property
    def aio_stub(self) -> "RolloutServiceAsyncStub":
        return self._on_running_loop()[1]

    @property
    def aio_channel(self) -> grpc.aio.Channel:
        return self._on_running_loop()[0]

    def _on_running_loop(self) -> "tuple[grpc.aio.Channel, RolloutServiceAsyncStub]":
        """A channel that was made on another loop would hang."""
        loop = asyncio.get_running_loop()
        with self._lock:
            self.check_open()
            if loop not in self._aio:
                self._aio = {old: pair for old, pair in self._aio.items() if not old.is_closed()}
                channel: grpc.aio.Channel = self._open(grpc.aio)
                self._aio[loop] = channel, RolloutServiceStub(channel)
            return self._aio[loop]

    def _open(self, api: ModuleType) -> Any:
        # gRPC reads its target as a URI, in which a socket path's "%", "?" and "#" are syntax.
        target = quote(self.address.removeprefix(TLS_PREFIX), safe="/:[]")
        if self._credentials:
            return api.secure_channel(target, self._credentials, CHANNEL_OPTIONS)
        return api.insecure_channel(target, CHANNEL_OPTIONS)

    def seconds(self, timeout: float | None) -> float | None:
        """A call's `timeout` as gRPC takes it: the default for None, and None for no limit."""
        if timeout is None:
            timeout = self.timeout
        _check_timeout(timeout)
        # gRPC overflows on a deadline centuries away, and then fails the call at once.
        return None if timeout > 1e9 else float(timeout)

    def error(self, cause: grpc.RpcError, doing: str = "") -> errors.RolloutError:
        """Our exception for a failed call. `doing` completes "... while", as in "sampling"."""
        if self._closed:
            return self._closed_error()
        return explain(cause, self.address, doing, tls=self._tls)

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
