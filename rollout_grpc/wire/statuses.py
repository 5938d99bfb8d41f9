"""Errors as gRPC statuses."""

from grpc import StatusCode

from rollout_grpc.core import errors

# Past about 8 KB of percent-encoded text, gRPC replaces the status with RESOURCE_EXHAUSTED.
MAX_DETAILS_BYTES = 2048

_ERRORS: dict[StatusCode, type[errors.RolloutError]] = {
    StatusCode.INVALID_ARGUMENT: errors.InvalidRequestError,
    StatusCode.DATA_LOSS: errors.CorruptUpdateError,
    StatusCode.ABORTED: errors.ConflictError,
    StatusCode.FAILED_PRECONDITION: errors.PreconditionError,
    StatusCode.RESOURCE_EXHAUSTED: errors.OverloadedError,
    StatusCode.UNAUTHENTICATED: errors.UnauthenticatedError,
    StatusCode.PERMISSION_DENIED: errors.PermissionDeniedError,
    StatusCode.UNAVAILABLE: errors.UnavailableError,
    StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceededError,
    StatusCode.INTERNAL: errors.ServerError,
}


def error_to_status(error: errors.RolloutError) -> tuple[StatusCode, str]:
    codes = (code for code, kind in _ERRORS.items() if isinstance(error, kind))
    return next(codes, StatusCode.INTERNAL), _shorten(str(error))


def error_from_status(code: StatusCode, details: str) -> errors.RolloutError:
    if code in _ERRORS:
        return _ERRORS[code](details)
    return errors.ServerError(f"{code.name}: {details}")


def _shorten(text: str) -> str:
    """Keeps both ends, because a message starts with the fault and ends with the way out."""
    raw = text.encode(errors="backslashreplace")
    if len(raw) > MAX_DETAILS_BYTES:
        half = MAX_DETAILS_BYTES // 2 - 4
        raw = raw[:half] + b" [...] " + raw[-half:]
    return raw.decode(errors="ignore")
