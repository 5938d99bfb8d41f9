"""When a failed call is tried again."""

import math
import random
import time

import grpc

from rollout_client.connection import Connection
from rollout_grpc.core.errors import (
    DeadlineExceededError,
    OverloadedError,
    RolloutError,
    UnavailableError,
)

FIRST_PAUSE = 0.2
LONGEST_PAUSE = 2.0
READY_POLL = 0.1
DIAGNOSIS_SECONDS = 1.0
"""How long a call that ran past its timeout may take to ask the server why."""

# Trainers seed the global generator. Drawing from it would change their runs, and would have
# every rank retry at the same moment.
_jitter = random.SystemRandom()


class Attempts:
    """The tries of one call. They share one deadline. A call that is not `repeatable` has one."""

    def __init__(
        self, connection: Connection, timeout: float | None, doing: str, *, repeatable: bool = True
    ) -> None:
        self._retries = connection.retries if repeatable else 0
        self._connection = connection
        self._doing = doing
        self._seconds = connection.seconds(timeout) or math.inf
        self._deadline = time.monotonic() + self._seconds
        self._failures = 0

    def remaining(self) -> float | None:
        """The timeout of the next try."""
        return None if self._seconds == math.inf else self._deadline - time.monotonic()

    def pause_after(self, cause: grpc.RpcError, *, delivered: bool = False) -> float:
        """The seconds to wait before the next try. Raises our exception if there is to be none.

        Once part of the reply is `delivered` to the caller, another try would repeat it.
        """
        error = self._connection.error(cause, self._doing)
        # The cause stays behind: it cannot be pickled, and it adds nothing to the message.
        if delivered:
            raise error from None
        try:
            return self._next_pause(error)
        except RolloutError as final:
            raise final from None

    def _next_pause(self, error: RolloutError) -> float:
        hint = error.retry_after if isinstance(error, OverloadedError) else None
        if hint is None:
            pause = min(FIRST_PAUSE * 2.0 ** min(self._failures, 16), LONGEST_PAUSE)
            pause *= _jitter.uniform(0.75, 1.25)
            self._failures += 1
        else:
            # The server is well, and this is a wait for a turn, so it uses up no try.
            pause = max(hint, FIRST_PAUSE) * _jitter.uniform(1.0, 1.5)
        if (
            not isinstance(error, UnavailableError | OverloadedError)
            or max(self._failures, 1) > self._retries
            or time.monotonic() + pause >= self._deadline
        ):
            raise error
        return pause


class ReadyAttempts(Attempts):
    """Polls until the deadline, however many tries that takes."""

    def __init__(self, connection: Connection, timeout: float | None) -> None:
        super().__init__(connection, timeout, "")
        self._reason = "It did not answer."

    def _next_pause(self, error: RolloutError) -> float:
        if isinstance(error, UnavailableError):
            self._reason = str(error)
        elif not isinstance(error, DeadlineExceededError):
            raise error
        if time.monotonic() >= self._deadline:
            raise DeadlineExceededError(
                f"The server at {self._connection.address} was not ready within "
                f"{self._seconds:g} s. {self._reason}"
            )
        return READY_POLL
