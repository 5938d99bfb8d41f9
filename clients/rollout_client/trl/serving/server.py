"""One server as the main process sees it, whoever started it."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property

from rollout_client import RolloutClient, ServerInfo
from rollout_client.connection import DEFAULT_RETRIES
from rollout_client.trl.serving.local_server import LocalServer
from rollout_client.trl.serving.patience import Patience
from rollout_grpc.core.errors import DeadlineExceededError, RolloutError, UnavailableError

logger = logging.getLogger(__name__)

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
    """The server at an address, or a child process, which is started again if it dies."""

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
        return self._connect()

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

    def wait(self) -> ServerInfo:
        """Returns once it serves, or raises once it has stayed away for the timeout."""
        client, patience, said = self._polling_client, Patience(self._timeout), False
        while True:
            self._revive()
            try:
                return client.info(timeout=min(self._timeout, _INFO_SECONDS))
            except RolloutError as error:
                frozen = isinstance(error, DeadlineExceededError)
                time.sleep(patience.pause_after(UnavailableError(error) if frozen else error))
                if not said:
                    said = True
                    logger.warning("Waiting for up to %g s. %s", self._timeout, error)

    def note_progress(self) -> None:
        """Training has moved on, so the deaths so far were not a loop."""
        self._restarts = 0

    def obituary(self) -> str | None:
        return self._own.obituary() if self._own else None

    @cached_property
    def _polling_client(self) -> RolloutClient:
        return self._connect(retries=0)

    def _connect(self, retries: int = DEFAULT_RETRIES) -> RolloutClient:
        token, tls = (self._own.write_token, False) if self._own else (None, None)
        return self.enter_context(
            RolloutClient(
                self.address, timeout=self._timeout, retries=retries, token=token, tls=tls
            )
        )

    def _revive(self) -> None:
        if not (self._own and (obituary := self._own.obituary())):
            return
        if self._restarts == _RESTARTS_IN_A_ROW:
            raise UnavailableError(
                f"The server at {self.address} has died {self._restarts + 1} times without a "
                "training step in between, and is not started again."
            )
        logger.warning("%s\nStarting it again.", obituary)
        self._restarts += 1
        self._own.restart()
