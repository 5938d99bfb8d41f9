"""One server as the main process sees it, whoever started it."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from rollout_client import RolloutClient, ServerInfo
from rollout_client.connection import DEFAULT_RETRIES
from rollout_client.retries import Attempts
from rollout_client.training.local_server import LocalServer
from rollout_client.training.retry import Retry
from rollout_client.weights.calls import describe_weights
from rollout_client.weights.cancellation import Cancellation
from rollout_grpc.core.errors import DeadlineExceededError, RolloutError, UnavailableError

logger = logging.getLogger(__name__)

_Client = TypeVar("_Client", bound=RolloutClient)

_INFO_SECONDS = 10
_RESTARTS_IN_A_ROW = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """What a worker needs to reach a server. A `token` or `tls` of None is the environment's."""

    address: str = ""
    url: str = ""
    timeout: float
    token: str | None = field(default=None, repr=False)
    model: str = ""
    adapter: str = ""
    tls: bool | None = None


class Server(ExitStack):
    """The server at an address, or a child process, which is started again if it dies.

    Leaving it as a context, or `close`, closes its clients and stops the child. `timeout` limits
    each call and each wait, and `url` is that of the HTTP port of a server at an address.
    """

    def __init__(self, place: str | LocalServer, timeout: float, url: str = "") -> None:
        super().__init__()
        self._place = place
        self._timeout = timeout
        self._url = url
        self._restarts = 0
        self._own = None if isinstance(place, str) else place
        if self._own:
            self.callback(self._own.stop)

    @cached_property
    def client(self) -> RolloutClient:
        """It may write."""
        return self.connect(RolloutClient)

    @cached_property
    def address(self) -> str:
        if isinstance(self._place, str):
            return self._place
        self._place.wait_until_listening()
        return self._place.address

    def target(self, model: str = "", adapter: str = "") -> Target:
        return Target(
            address=self.address,
            url=self._own.url if self._own else self._url,
            timeout=self._timeout,
            token=self._own.token if self._own else None,
            model=model,
            adapter=adapter,
            tls=False if self._own else None,
        )

    @property
    def write_token(self) -> str | None:
        """None stands for the environment's."""
        return self._own.write_token if self._own else None

    def connect(self, kind: type[_Client], retries: int = DEFAULT_RETRIES) -> _Client:
        """Another client that may write. It is closed with the server."""
        token, tls = (self._own.write_token, False) if self._own else (None, None)
        client = kind(self.address, timeout=self._timeout, retries=retries, token=token, tls=tls)
        self.enter_context(client)
        return client

    def wait(self) -> ServerInfo:
        """Returns once it serves, or raises once it has stayed away for the timeout."""
        client, retry, said = self._polling_client, Retry(self._timeout), False
        while True:
            self._restart_if_dead()
            try:
                return client.info(timeout=min(self._timeout, _INFO_SECONDS))
            except RolloutError as error:
                frozen = isinstance(error, DeadlineExceededError)
                time.sleep(retry.pause_after(UnavailableError(error) if frozen else error))
                if not said:
                    said = True
                    logger.warning("Waiting for up to %g s. %s", self._timeout, error)

    def ties(self, first: str, second: str) -> bool:
        """Whether it holds the tensors of these names as one."""
        self.wait()
        connection = self.client._connection
        attempts = Attempts(connection, None, "describing its weights")
        tensors = describe_weights(connection, attempts, Cancellation()).tensors
        return any(first in tensor.names and second in tensor.names for tensor in tensors)

    def note_progress(self) -> None:
        """Training has moved on, so the deaths so far were not a loop."""
        self._restarts = 0

    def exit_report(self) -> str | None:
        return self._own.exit_report() if self._own else None

    @cached_property
    def _polling_client(self) -> RolloutClient:
        return self.connect(RolloutClient, retries=0)

    def _restart_if_dead(self) -> None:
        if not (self._own and (exit_report := self._own.exit_report())):
            return
        if self._restarts == _RESTARTS_IN_A_ROW:
            raise UnavailableError(
                f"The server at {self.address} has died {self._restarts + 1} times without a "
                "training step in between, and is not started again."
            )
        logger.warning("%s\nStarting it again.", exit_report)
        self._restarts += 1
        self._own.restart()
