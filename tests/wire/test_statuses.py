import grpc
import pytest
from google.rpc import error_details_pb2 as details
from grpc_status import rpc_status

from rollout_grpc.core import errors
from rollout_grpc.wire.statuses import MAX_DETAILS_BYTES, error_from_status, error_to_status

NEVER_SENT = (errors.StartupError, errors.WeightMismatchError)
KINDS = [
    kind for kind in errors.RolloutError.__subclasses__() if kind.__module__ == errors.__name__
]


def received(error, text=None):
    status = error_to_status(error)
    return grpc.aio.AioRpcError(status.code, (), status.trailing_metadata, text or status.details)


def unpacked(error, kind):
    found = kind()
    assert any(detail.Unpack(found) for detail in rpc_status.from_call(received(error)).details)
    return found


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in NEVER_SENT])
def test_every_error_keeps_its_type_and_text(kind):
    error = error_from_status(received(kind("Zoë's 100% reason")))
    assert (type(error), str(error)) == (kind, "Zoë's 100% reason")


def test_errors_carry_the_standard_details():
    full, wrong = errors.OverloadedError("full", 1.5), errors.InvalidRequestError("too many", "n")
    assert unpacked(full, details.RetryInfo).retry_delay.ToMilliseconds() == 1500
    (violation,) = unpacked(wrong, details.BadRequest).field_violations
    assert (violation.field, violation.description) == ("n", "too many")
    about = unpacked(wrong, details.ErrorInfo)
    assert (about.domain, about.reason) == ("rollout_grpc", "INVALID_REQUEST_ERROR")
    assert error_from_status(received(full)).retry_after == 1.5
    assert error_from_status(received(wrong)).field == "n"


def test_details_that_do_not_match_the_status_are_left_out():
    error = error_from_status(received(errors.OverloadedError("full", 1.5), "A proxy's words"))
    assert (str(error), error.retry_after) == ("A proxy's words", None)


def test_a_long_reason_keeps_both_ends():
    text = error_to_status(errors.ServerError("Fault. " + "語" * 9000 + " Way out.")).details
    assert len(text.encode()) <= MAX_DETAILS_BYTES
    assert text.startswith("Fault. 語")
    assert text.endswith("語 Way out.")
