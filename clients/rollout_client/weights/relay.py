"""Sends an update's batches straight to a server's replicas, where they can be reached."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Self

import grpc

from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.calls import UpdateCall
from rollout_grpc.core.errors import UnavailableError
from rollout_grpc.core.relay import Relay
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.relay import RelayWriter

_log = logging.getLogger(__name__)
_OPENING_SECONDS = 15.0
# The router gives up an update from whose sender it hears nothing for a minute.
_REPORT_SECONDS = 5.0
_POLL_SECONDS = 0.1
# A firewall that drops packets costs seconds at each try, so it is not tried at every push.
_RETRY_SECONDS = 600.0
_UNREACHABLE: "weakref.WeakKeyDictionary[Connection, tuple[tuple[str, ...], float]]"
_UNREACHABLE = weakref.WeakKeyDictionary()


class RelayCall:
    """It takes the batches in the place of `call`, which keeps the turn and makes the commit."""

    def __init__(self, call: UpdateCall, relay: Relay, sender: int) -> None:
        self._call, self._window = call, relay.window
        self._changed = threading.Event()
        self._writer = RelayWriter(relay, 0, sender, self._changed.set)
        self._reported = time.monotonic()

    @classmethod
    def open(
        cls,
        connection: Connection,
        call: UpdateCall,
        manifest: pb.WeightManifest,
        attempts: Attempts,
        has_shared_memory: bool,
    ) -> Self | None:
        """Returns None if the batches are to go through `call`."""
        relay = _ask(connection, manifest, attempts, has_shared_memory)
        if relay is None:
            return None
        addresses, until = _UNREACHABLE.get(connection, ((), 0.0))
        if addresses == relay.addresses and time.monotonic() < until:
            return None
        opened = cls(call, relay, manifest.sender)
        writer, deadline = opened._writer, time.monotonic() + _OPENING_SECONDS
        try:
            opened._wait_until(lambda: writer.opened or writer.lost or time.monotonic() > deadline)
        except BaseException:
            opened.close()
            raise
        if writer.opened:
            return opened
        reason = writer.lost or f"They did not answer within {_OPENING_SECONDS:g} s."
        opened.close()
        _log.log(
            logging.INFO if addresses else logging.WARNING,
            "The weights go through the server at %s, which is slower than sending them to its "
            "replicas. %s",
            connection.address,
            reason,
        )
        _UNREACHABLE[connection] = relay.addresses, time.monotonic() + _RETRY_SECONDS
        return None

    def send(self, message: bytes) -> None:
        self._wait_for_confirmations(self._writer.sent + 1 - self._window)
        self._writer.send(message)

    def finish(self) -> None:
        """Returns once the update can be committed."""
        self._wait_for_confirmations(self._writer.sent)
        self._report()
        self.close()

    def close(self) -> None:
        self._writer.close()

    def _wait_for_confirmations(self, count: int) -> None:
        writer = self._writer
        self._wait_until(lambda: writer.confirmed >= count or writer.lost)
        if writer.lost:
            # If the router has ended the update, its reason follows in a moment, and is the cause.
            deadline = time.monotonic() + 1
            self._wait_until(lambda: time.monotonic() > deadline)
            raise UnavailableError(
                f"The last replica was lost while it received new weights. {writer.lost} "
                "The update was not committed. Push it again."
            )

    def _wait_until(self, condition: Callable[[], object]) -> None:
        while True:
            self._changed.clear()
            self._call.check_running()
            if self._writer.refusal:
                raise self._writer.refusal
            if time.monotonic() > self._reported + _REPORT_SECONDS:
                self._report()
            if condition():
                return
            self._changed.wait(_POLL_SECONDS)

    def _report(self) -> None:
        batch = pb.WeightBatch(relayed_batches=self._writer.sent)
        self._call.send(pb.StreamWeightsRequest(batch=batch).SerializeToString())
        self._reported = time.monotonic()


def _ask(
    connection: Connection, manifest: pb.WeightManifest, attempts: Attempts, has_shared_memory: bool
) -> Relay | None:
    request = pb.OpenRelayRequest(
        update_id=manifest.update_id,
        sender=manifest.sender,
        has_shared_memory=has_shared_memory,
        want_tls=connection.uses_tls,
    )
    try:
        reply = connection.stub.OpenRelay(request, attempts.remaining(), connection.metadata)
    except grpc.RpcError as error:
        raise connection.error(error, "opening a weight update") from None
    if not reply.addresses or (connection.uses_tls and not reply.certificate):
        return None
    return Relay(tuple(reply.addresses), reply.ticket, reply.certificate, reply.window)
