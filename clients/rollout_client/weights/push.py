"""Sends new weights."""

import contextlib
import logging
import secrets
import socket
import weakref
from dataclasses import dataclass
from functools import partial as bind
from typing import TYPE_CHECKING

from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.adapters import Form, choose_form
from rollout_client.weights.bases import Bases
from rollout_client.weights.batches import BatchWriter, InlineOutlet, RelayOutlet, RingOutlet
from rollout_client.weights.calls import UpdateCall, describe_weights
from rollout_client.weights.cancellation import Cancellation
from rollout_client.weights.cuda_ipc import GpuOutlet
from rollout_client.weights.lost_replies import recover_reply
from rollout_client.weights.options import (
    InFlightName,
    Progress,
    WeightSource,
    check_switches,
    in_flight_mode,
)
from rollout_client.weights.relay import RelayCall
from rollout_client.weights.senders import Senders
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
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.shared_memory import Ring
from rollout_grpc.wire.weights import manifest_to_message

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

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
    group: "ProcessGroup | None" = None,
    timeout: float | None = None,
    cancellation: Cancellation | None = None,
) -> WeightUpdate:
    """Returns once the weights are being served. `source` is read once, on the calling thread."""
    senders = Senders(group)
    cancellation = cancellation or Cancellation()
    push: _Push

    def prepare() -> tuple[str, str]:
        nonlocal push
        check_switches(partial=partial, shared_memory=shared_memory, delta=delta)
        form = choose_form(source, adapter)
        if form.adapter and delta:
            raise InvalidRequestError("An adapter is always sent whole. Leave delta unset.")
        tensors = Source(form.tensors, progress, keep_shards=senders.count > 1)
        manifest = Manifest(
            policy_version=policy_version,
            partial=partial,
            in_flight=in_flight_mode(in_flight),
            adapter=form.adapter,
            update_id=update_id or secrets.token_hex(16),
            checkpoint=tensors.is_checkpoint,
            senders=senders.count,
        )
        push = _Push(
            connection,
            senders,
            form,
            tensors,
            manifest_to_message(manifest),
            Attempts(connection, timeout, "opening a weight update"),
            cancellation,
            shared_memory,
            delta,
        )
        return manifest.update_id, socket.gethostname()

    ids, hosts = zip(*senders.all_do(prepare), strict=True)
    push.manifest.update_id = ids[0]
    with contextlib.closing(push):
        # The others can join only an update that is open.
        senders.all_do(lambda: push.open() if senders.rank == 0 else None)
        senders.all_do(lambda: push.open() if senders.rank else None)
        update = senders.any_does(lambda: push.send(hosts.count(hosts[senders.rank]) / len(hosts)))
    if adapter and push.form.why_merged:
        _say_merged_once(connection, adapter, push.form.why_merged)
    return update


@dataclass
class _Push:
    """One sender's part of an update."""

    connection: Connection
    senders: Senders
    form: Form
    source: Source
    manifest: pb.WeightManifest
    attempts: Attempts
    cancellation: Cancellation
    shared_memory: bool | None
    delta: bool | None
    _call: UpdateCall | None = None
    _ring: Ring | None = None
    _relay: RelayCall | None = None

    def open(self) -> None:
        manifest = self.manifest
        manifest.sender = self.senders.rank
        manifest.want_shared_memory = self.shared_memory is not False
        # An adapter is too small to gain by it, and deltas are found on the host.
        manifest.want_cuda_ipc = uses_cuda() and not (self.form.adapter or self.delta)
        self._call = UpdateCall.open(self.connection, manifest, self.attempts, self.cancellation)
        self._ring = Ring.attach(self._call.ring_name)
        if self.shared_memory and self._ring is None:
            raise PreconditionError(
                f"No memory can be shared with the server at {self.connection.address}. That takes "
                "Linux, one host, one user, and 17 MB free in a /dev/shm that both see. "
                "Leave shared_memory unset to fall back on the connection."
            )

    def send(self, share_of_host: float) -> WeightUpdate:
        """`share_of_host` is how much of the model the senders on this machine send together."""
        call = self._call
        assert call is not None
        try:
            if call.may_relay and not self.shared_memory:
                shares_memory = self._ring is not None
                self._relay = RelayCall.open(
                    self.connection, call, self.manifest, self.attempts, shares_memory
                )
            self._write(call, share_of_host)
            if self._relay:
                self._relay.finish()
        except Exception:
            self.close()
            if self.senders.count > 1:
                self.source.skip_rest()
            raise
        try:
            return call.commit()
        except (UnavailableError, DeadlineExceededError) as error:
            if self.senders.rank or not call.commit_sent:
                raise
            return recover_reply(
                error, self.connection, self.manifest, self.attempts, self.cancellation
            )

    def close(self) -> None:
        if self._call:
            self._call.close()
        if self._relay:
            self._relay.close()

    def _write(self, call: UpdateCall, share_of_host: float) -> None:
        ring, adapter, delta = None if self._relay else self._ring, self.form.adapter, self.delta
        describe = bind(describe_weights, self.connection, self.attempts, self.cancellation)
        bases = Bases.of(self.connection)
        # Through shared memory, a value is sent sooner than it is compared.
        may_use_deltas = not adapter and (delta or (delta is None and ring is None))
        # This call has the turn, so the digests stay true until it ends. A base that differs is
        # known before any tensor is pulled, and nothing has to be sent twice.
        served = bases.compare(describe) if may_use_deltas else describe()
        catalog = Catalog(
            served,
            lambda: describe(checkpoint=True).checkpoint_tensors,
            checkpoint_first=self.manifest.checkpoint and not adapter,
        )
        with contextlib.closing(GpuOutlet(call.gpu_offer)) as gpu:
            inline = RelayOutlet(self._relay) if self._relay else InlineOutlet(call)
            writer = BatchWriter(RingOutlet(call, ring, gpu) if ring else inline)
            if adapter:
                send_factors(writer, self.source, self.senders, catalog)
            elif delta or (may_use_deltas and bases.pay_for(served, share_of_host)):
                send_tensors(writer, self.source, self.senders, catalog, bases)
            else:
                bases.clear()
                send_tensors(writer, self.source, self.senders, catalog, None)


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
