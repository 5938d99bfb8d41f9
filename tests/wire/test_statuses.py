import pytest

from rollout_grpc.core import errors
from rollout_grpc.wire.statuses import MAX_DETAILS_BYTES, error_from_status, error_to_status

NEVER_SENT = (errors.StartupError, errors.WeightMismatchError)
KINDS = [
    kind for kind in errors.RolloutError.__subclasses__() if kind.__module__ == errors.__name__
]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in NEVER_SENT])
def test_every_error_keeps_its_type_and_text(kind):
    error = error_from_status(*error_to_status(kind("Zoë's 100% reason")))
    assert (type(error), str(error)) == (kind, "Zoë's 100% reason")


def test_a_long_reason_keeps_both_ends():
    _, text = error_to_status(errors.ServerError("Fault. " + "語" * 9000 + " Way out."))
    assert len(text.encode()) <= MAX_DETAILS_BYTES
    assert text.startswith("Fault. 語")
    assert text.endswith("語 Way out.")
