"""Sends new weights."""

import contextlib

from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.calls import UpdateCall, describe_weights
from rollout_client.weights.cancellation import Cancellation
from rollout_client.weights.options import InFlightName, WeightSource
from rollout_grpc.core.errors import InvalidRequestError, PreconditionError
from rollout_grpc.core.weights import InFlight, Manifest, WeightUpdate
from rollout_grpc.wire.shared_memory import Ring
from rollout_grpc.wire.weights import manifest_to_message


def push_weights(
    connection: Connection,
    source: WeightSource,
    *,
    policy_version: int | None = None,
    in_flight: InFlight | InFlightName = InFlight.KEEP,
    partial: bool = False,
    shared_memory: bool | None = None,
    delta: bool | None = None,
    timeout: float | None = None,
    cancellation: Cancellation | None = None,
) -> WeightUpdate:
    """Returns once the weights are being served. `source` is read once, on the calling thread."""
    # These import torch, which a client that only samples never needs.
    from rollout_client.weights.bases import Bases
    from rollout_client.weights.batches import BatchWriter, InlineOutlet, RingOutlet
    from rollout_client.weights.sending import send_tensors
    from rollout_client.weights.sources import Source

    _check_switches(partial=partial, shared_memory=shared_memory, delta=delta)
    manifest = manifest_to_message(
        Manifest(policy_version=policy_version, partial=partial, in_flight=_mode(in_flight))
    )
    manifest.want_shared_memory = shared_memory is not False
    tensors = Source(source)
    cancellation = cancellation or Cancellation()
    attempts = Attempts(connection, timeout, "opening a weight update")

    with contextlib.closing(UpdateCall.open(connection, manifest, attempts, cancellation)) as call:
        ring = Ring.attach(call.ring_name)
        if shared_memory and ring is None:
            raise PreconditionError(
                f"No memory can be shared with the server at {connection.address}. That takes "
                "Linux, one host, one user, and 17 MB free in a /dev/shm that both see. "
                "Leave shared_memory unset to fall back on the connection."
            )
        bases = Bases.of(connection)
        # Through shared memory, a value is sent sooner than it is compared.
        may_use_deltas = delta or (delta is None and ring is None)
        # This call has the turn, so the digests stay true until it ends. A base that differs is
        # known before any tensor is pulled, and nothing has to be sent twice.
        served = describe_weights(
            connection, attempts, cancellation, digests=may_use_deltas and bool(bases)
        )
        use_deltas = delta or (may_use_deltas and bases.pay_for(served))
        if not use_deltas:
            bases.clear()
        writer = BatchWriter(RingOutlet(call, ring) if ring else InlineOutlet(call))
        send_tensors(writer, tensors, served, bases if use_deltas else None)
        return call.commit()


def _mode(in_flight: str) -> InFlight:
    try:
        return InFlight(in_flight)
    except ValueError:
        modes = ", ".join(repr(mode.value) for mode in InFlight)
        raise InvalidRequestError(f"in_flight must be one of {modes}, not {in_flight!r}.") from None


def _check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool):
            raise InvalidRequestError(f"{name} must be True or False, not {value!r}.")
