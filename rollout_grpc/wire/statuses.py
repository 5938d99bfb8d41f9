"""Errors as gRPC statuses, with the standard details of `google.rpc`."""

import contextlib
import re
from collections.abc import Iterator
from datetime import timedelta

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode
from grpc_status import rpc_status  # type: ignore[import-untyped]

from rollout_grpc.core import errors

# Past 8 KB of trailers, gRPC replaces the status with RESOURCE_EXHAUSTED. The text travels once
# percent-encoded, which can triple it, and once more among the details.
MAX_DETAILS_BYTES = 1500
_MAX_VIOLATION_BYTES = 300
DOMAIN = "rollout_grpc"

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


def error_to_status(error: errors.RolloutError) -> grpc.Status:
    codes = (code for code, kind in _ERRORS.items() if isinstance(error, kind))
    code = next(codes, StatusCode.INTERNAL)
    status = status_pb2.Status(code=code.value[0], message=_shorten(str(error), MAX_DETAILS_BYTES))
    for detail in _details(error, code):
        status.details.add().Pack(detail)
    converted: grpc.Status = rpc_status.to_status(status)
    return converted


def error_from_status(failure: grpc.RpcError) -> errors.RolloutError:
    code, text = failure.code(), failure.details() or ""
    if code not in _ERRORS:
        return errors.ServerError(f"{code.name}: {text}")
    error = _ERRORS[code](text)
    # A proxy may rewrite the status, and leave details that no longer match it.
    with contextlib.suppress(ValueError, DecodeError):
        status = rpc_status.from_call(failure)
        retry, bad = error_details_pb2.RetryInfo(), error_details_pb2.BadRequest()
        for detail in status.details if status else ():
            if isinstance(error, errors.OverloadedError) and detail.Unpack(retry):
                error.retry_after = retry.retry_delay.ToNanoseconds() / 1e9
            if isinstance(error, errors.InvalidRequestError) and detail.Unpack(bad):
                error.field = next((violation.field for violation in bad.field_violations), "")
    return error


def _details(error: errors.RolloutError, code: StatusCode) -> Iterator[Message]:
    words = re.findall("[A-Z][a-z]+", _ERRORS[code].__name__)
    yield error_details_pb2.ErrorInfo(reason="_".join(words).upper(), domain=DOMAIN)
    if isinstance(error, errors.OverloadedError) and error.retry_after is not None:
        yield error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=error.retry_after))
    if isinstance(error, errors.InvalidRequestError):
        violation = error_details_pb2.BadRequest.FieldViolation(
            field=error.field, description=_shorten(str(error), _MAX_VIOLATION_BYTES)
        )
        yield error_details_pb2.BadRequest(field_violations=[violation])


def _shorten(text: str, limit: int) -> str:
    """Keeps both ends, because a message starts with the fault and ends with the way out."""
    raw = text.encode(errors="backslashreplace")
    if len(raw) > limit:
        half = limit // 2 - 4
        raw = raw[:half] + b" [...] " + raw[-half:]
    return raw.decode(errors="ignore")
