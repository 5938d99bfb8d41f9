"""Errors as HTTP replies, in the shape of the dialect that was spoken."""

import json
import logging
import math
from dataclasses import dataclass

from rollout_grpc.core import errors

_log = logging.getLogger(__name__)
_MESSAGE_CHARACTERS = 2000

# A 4xx ends a TRL run, and a 5xx is retried. So overload is 503, not 429; and a failed
# precondition is 400, since OpenAI's clients retry a 409.
_STATUSES: dict[type[errors.RolloutError], tuple[int, str]] = {
    errors.InvalidRequestError: (400, "invalid_argument"),
    errors.PreconditionError: (400, "failed_precondition"),
    errors.CorruptUpdateError: (400, "data_loss"),
    errors.UnauthenticatedError: (401, "unauthenticated"),
    errors.PermissionDeniedError: (403, "permission_denied"),
    errors.ConflictError: (409, "aborted"),
    errors.OverloadedError: (503, "resource_exhausted"),
    errors.UnavailableError: (503, "unavailable"),
    errors.DeadlineExceededError: (504, "deadline_exceeded"),
}
_TYPES = {401: "authentication_error", 403: "permission_error"}
_ANTHROPIC_TYPES = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class RequestError(errors.RolloutError):
    """A request that is wrong in a way for which HTTP or OpenAI has a name."""

    def __init__(
        self, message: str, *, status: int = 400, code: str = "invalid_argument", field: str = ""
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field


@dataclass(frozen=True, slots=True)
class ErrorResponse:
    status: int
    code: str
    headers: dict[str, str]
    body: bytes
    event: bytes
    """In place of the body, for a stream that has begun."""

    @classmethod
    def of(cls, error: Exception, path: str) -> "ErrorResponse":
        if not isinstance(error, errors.RolloutError):
            _log.error("An HTTP request failed", exc_info=error)
            error = errors.ServerError(f"The request failed with {type(error).__name__}: {error}")
        known = (value for kind, value in _STATUSES.items() if isinstance(error, kind))
        status, code = next(known, (500, "internal"))
        if isinstance(error, RequestError):
            status, code = error.status, error.code
        headers = {"content-type": "application/json"}
        if status == 401:
            headers["www-authenticate"] = "Bearer"
        if status == 503:
            headers["retry-after"] = str(math.ceil(getattr(error, "retry_after", None) or 1))
        described = {
            "message": _shorten(str(error)),
            "type": "server_error"
            if status >= 500
            else _TYPES.get(status, "invalid_request_error"),
            "param": _shorten(getattr(error, "field", "")) or None,
            "code": code,
        }
        body: dict[str, object] = {"error": described}
        event, name = body, b""
        if "/v1/messages" in path:
            described["type"] = _ANTHROPIC_TYPES.get(status, described["type"])
            body["type"], name = "error", b"event: error\n"
        elif "/v1/responses" in path:
            # The event's own fields, and the one at which OpenAI's clients raise.
            event, name = described | {"type": "error"} | body, b"event: error\n"
        data = b"data: %s\n\n" % json.dumps(event).encode()
        return cls(status, code, headers, json.dumps(body).encode(), name + data)


def _shorten(text: str) -> str:
    half = _MESSAGE_CHARACTERS // 2
    return text if len(text) <= _MESSAGE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
