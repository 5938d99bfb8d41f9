"""What a failed call means to its caller."""

import grpc

from rollout_client.security import Tls
from rollout_grpc.core import errors
from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.credentials import CA_VARIABLE, CERTIFICATE_VARIABLE, KEY_VARIABLE
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.wire.statuses import error_from_status

# gRPC reports all of these as UNAVAILABLE, and tells them apart only in words.
_NOT_HTTP2 = ("http1.x server", "Failed parsing HTTP/2", "Expected SETTINGS frame", "ALPN")
_NOT_TLS = ("WRONG_VERSION_NUMBER",)
_NOT_TRUSTED = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification Check failed", "Peer name")
_HUNG_UP = ("Socket closed", "Connection reset", "End of TCP stream", "Broken pipe")


def explain(
    cause: grpc.RpcError, address: str, doing: str, *, tls: Tls | None
) -> errors.RolloutError:
    code, details = cause.code(), cause.details() or ""
    server = f"The server at {address}"
    during = f" while {doing}" if doing else ""
    # With trailers, the server ended the call itself, and has said why.
    if code is grpc.StatusCode.DEADLINE_EXCEEDED and not cause.trailing_metadata():
        return errors.DeadlineExceededError(
            f"{server} ran past the timeout{during}. If it is only busy, raise the timeout."
        )
    if code is grpc.StatusCode.UNAVAILABLE and (mismatch := _mismatch(server, details)):
        return mismatch
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        hint = _hint(details, tls)
        return errors.UnavailableError(f"{server} was unavailable{during}: {details}{hint}")
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return errors.PreconditionError(
            f"{server} is not a rollout server, or is older than this client: {details}"
        )
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return errors.InvalidRequestError(f"{details}. Send less in one call.")
    return error_from_status(cause)


def explain_wait(
    late: errors.DeadlineExceededError, info: ServerInfo, adapter: str, version: int
) -> errors.DeadlineExceededError:
    """What a call that ran past its timeout was waiting for, if not just for its turn."""
    versions = {"": info.policy_version} | {a.name: a.policy_version for a in info.adapters}
    what = f"the adapter {quoted(adapter)}" if adapter else "the weights"
    if adapter not in versions:
        reason = f"version {version} of {what}, which is not loaded. Push it."
    elif versions[adapter] < version:
        reason = (
            f"version {version} of {what}, and the server has version {versions[adapter]}. "
            "Push that version, or lower min_policy_version."
        )
    elif info.needs_weights:
        reason = "weights, since the server holds none. Push a whole update."
    elif info.sleep_level:
        reason = "the server to wake. Call wake()."
    elif info.paused:
        reason = "the server's pause to end. Call resume()."
    else:
        return late
    return errors.DeadlineExceededError(f"The call ran past its timeout, waiting for {reason}")


def _mismatch(server: str, details: str) -> errors.RolloutError | None:
    """A fault in how the two ends are set up, which waiting will not mend."""
    if "failed to connect" not in details:
        return None
    if any(sign in details for sign in _NOT_HTTP2):
        return errors.InvalidRequestError(
            f"{server} does not speak gRPC; this looks like an HTTP port. "
            "Use the address in the server's 'Listening on' line."
        )
    if any(sign in details for sign in _NOT_TLS):
        return errors.InvalidRequestError(
            f"{server} does not speak TLS. Leave out grpcs://, and pass tls=False or unset "
            f"{CA_VARIABLE} and {CERTIFICATE_VARIABLE}."
        )
    if any(sign in details for sign in _NOT_TRUSTED):
        return errors.InvalidRequestError(
            f"{server} has a certificate that is not trusted for this name. Use a name that it "
            f"holds, and set {CA_VARIABLE} to the authority that signed it. ({details})"
        )
    return None


def _hint(details: str, tls: Tls | None) -> str:
    """A server that turns a handshake down just hangs up, as does one that is going away."""
    if "failed to connect" not in details or not any(sign in details for sign in _HUNG_UP):
        return ""
    if tls is None:
        return ". If it speaks TLS, begin its address with grpcs://."
    return (
        f". If it asks for a client certificate, check {CERTIFICATE_VARIABLE} and {KEY_VARIABLE}."
    )
