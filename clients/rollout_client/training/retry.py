"""Which of a server's failures a run retries, and for how long."""

import time

from rollout_grpc.core.errors import (
    ConflictError,
    CorruptUpdateError,
    OverloadedError,
    RolloutError,
    ServerError,
    UnavailableError,
)

TIMEOUT = "the server timeout (vllm_server_timeout in TRL)"

_PAUSE_SECONDS = 0.25
_FAULT_PAUSE_SECONDS = 1.0
_FAULTS = 3


class Retry:
    """The tries of one call. The clock starts at the first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._faults = 0

    def pause_after(self, error: RolloutError) -> float:
        """The seconds to wait before the next try. Raises if there is to be none."""
        if isinstance(error, ServerError | ConflictError | CorruptUpdateError):
            # A server that is about to exit fails its calls this way. So does one whose logits
            # are NaN, and that will not pass.
            self._faults += 1
            if self._faults == _FAULTS:
                raise error
            return _FAULT_PAUSE_SECONDS
        if not isinstance(error, UnavailableError | OverloadedError):
            raise error
        self._deadline = self._deadline or time.monotonic() + self._seconds
        if time.monotonic() > self._deadline:
            raise type(error)(
                f"Gave up after {self._seconds:g} s, which is {TIMEOUT}. {error}"
            ) from None
        return getattr(error, "retry_after", None) or _PAUSE_SECONDS
