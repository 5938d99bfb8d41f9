"""Sends new weights."""

import contextlib
import logging
import secrets
import weakref
from functools import partial as bind

from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.adapters import choose_form
from rollout_client.weights.bases import Bases
from rollout_client.weights.batches import BatchWriter, InlineOutlet, RingOutlet
from rollout_client.weights.calls import UpdateCall, describe_weights
from rollout_client.weights.cancellation import Cancellation
from rollout_client.weights.cuda_ipc import GpuOutlet
from rollout_client.weights.lost_replies import recover_reply
from rollout_client.weights.options import InFlightName, Progress, WeightSource
from rollout_client.weights.sending import send_factors, send_tensors
from rollout_client.weights.sources import Source
from rollout_client.weights.tensors import uses_cuda
from rollout_grpc.core.catalog import Catalog, quoted
from rollout_grpc.core.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    PreconditionError,
    UnavailableError,
)
from rollout_grpc.core.weights import InFlight, Manifest, WeightUpdate
from rollout_grpc.wire.shared_memory import Ring
from rollout_grpc.wire.weights import manifest_to_message

_log = logging.getLogger(__name__)
_SAID: "weakref.WeakKeyDictionary[Connection, set[str]]" = weakref.WeakKeyDictionary()


def push_weights(
    connection: Connection,
    source: WeightSource,
    *,
    policy_version: int | None = None,
    in_flight: InFlight | InFlightName = InFlight.KEEP,
    partial: bool = False,
    shared_memory: bool | None = None,
    delta: bool | None = None,
    adapter: str | None = None,
    update_id: str | None = None,
    progress: Progress | None = None,
    timeout: float | None = None,
    cancellation: Cancellation | None = None,
) -> WeightUpdate:
    """Returns once the weights are being served. `source` is read once, on the calling thread."""
    _check_switches(partial=partial, shared_memory=shared_memory, delta=delta)
    form = choose_form(source, adapter)
    if form.adapter and delta:
        raise InvalidRequestError("An adapter is always sent whole. Leave delta unset.")
    tensors = Source(form.tensors, progress)
    manifest = manifest_to_message(
        Manifest(
            policy_version=policy_version,
            partial=partial,
            in_flight=_mode(in_flight),
            adapter=form.adapter,
            update_id=update_id or secrets.token_hex(16),
            checkpoint=tensors.is_checkpoint,
        )
    )
    manifest.want_shared_memory = shared_memory is not False
    # An adapter is too small to gain by it, and deltas are found on the host.
    manifest.want_cuda_ipc = uses_cuda() and not (form.adapter or delta)
    cancellation = cancellation or Cancellation()
    attempts = Attempts(connection, timeout, "opening a weight update")
    describe = bind(describe_weights, connection, attempts, cancellation)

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
        may_use_deltas = not form.adapter and (delta or (delta is None and ring is None))
        # This call has the turn, so the digests stay true until it ends. A base that differs is
        # known before any tensor is pulled, and nothing has to be sent twice.
        served = describe(digests=may_use_deltas and bool(bases))
        catalog = Catalog(
            served,
            lambda: describe(checkpoint=True).checkpoint_tensors,
            checkpoint_first=manifest.checkpoint and not form.adapter,
        )
        with contextlib.closing(GpuOutlet(call.gpu_offer)) as gpu:
            writer = BatchWriter(RingOutlet(call, ring, gpu) if ring else InlineOutlet(call))
            if form.adapter:
                send_factors(writer, tensors, catalog)
            elif delta or (may_use_deltas and bases.pay_for(served)):
                send_tensors(writer, tensors, catalog, bases)
            else:
                bases.clear()
                send_tensors(writer, tensors, catalog, None)
        try:
            update = call.commit()
        except (UnavailableError, DeadlineExceededError) as error:
            if not call.commit_sent:
                raise
            update = recover_reply(error, connection, manifest, attempts, cancellation)
    if adapter and form.why_merged:
        _say_merged_once(connection, adapter, form.why_merged)
    return update


def _say_merged_once(connection: Connection, adapter: str, reason: str) -> None:
    said = _SAID.setdefault(connection, set())
    if adapter not in said:
        said.add(adapter)
        _log.warning(
            "%s cannot be served as an adapter, since %s. It is sent merged, in place of the "
            "server's base weights: sample from it without naming an adapter.",
            quoted(adapter),
            reason,
        )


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
