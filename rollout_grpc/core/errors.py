"""The one family of exceptions. Each keeps its type and its text across the wire."""


class RolloutError(Exception):
    """The base of every error that the server or the client raises."""


class InvalidRequestError(RolloutError, ValueError):
    """The request is wrong, and would be wrong again. `field` names the culprit, where known."""

    def __init__(self, message: str = "", field: str = "") -> None:
        super().__init__(message)
        self.field = field


class CorruptUpdateError(RolloutError):
    """An update's bytes were damaged or lost on the way. The served weights are unchanged."""


class ConflictError(RolloutError):
    """Another caller came between: its update is under way, or it aborted this call."""


class PreconditionError(RolloutError):
    """The request is well formed, but the server is not in the state that it needs."""


class OverloadedError(RolloutError):
    """The server has no room for the request now. `retry_after` is its hint, in seconds."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnauthenticatedError(RolloutError):
    """The server wants a token, and the call had none or a wrong one."""


class PermissionDeniedError(RolloutError):
    """The call's token may sample and score, but not change the server."""


class UnavailableError(RolloutError, ConnectionError):
    """The server cannot be reached, or is stopping."""


class DeadlineExceededError(RolloutError, TimeoutError):
    """The call did not end in time."""


class ServerError(RolloutError):
    """The server failed while it worked on a valid request."""


class StartupError(RolloutError):
    """The server cannot start with this model or these options."""


class WeightMismatchError(RolloutError):
    """The served weights are not the caller's. `tensors` names all that differ."""

    def __init__(self, message: str, tensors: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.tensors = tensors
