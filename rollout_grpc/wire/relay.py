"""The writing end of `RelayWeights`, which a sender and every replica but the last use alike.

A batch is confirmed once all replicas that follow have staged it, and is held until then. So when
a replica is lost, whoever wrote to it can go on with the next one, and no byte is missing there.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator

import grpc

from rollout_grpc.core import errors
from rollout_grpc.core.relay import Relay
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.channel_options import CHANNEL_OPTIONS
from rollout_grpc.wire.statuses import error_from_status

SERVICE = pb.DESCRIPTOR.services_by_name["RelayService"].full_name
METHOD = "RelayWeights"
RESPONSE_HEADER = "rollout-relay"
SENDER_HEADER, FIRST_HEADER = "rollout-sender", "rollout-first-batch"
CERTIFIED_NAME = "replica.invalid"
"""All replicas show one certificate, since a sender trusts that one alone."""

_OPTIONS = dict(CHANNEL_OPTIONS) | {
    # The router waits for a minute, and a cut link must be left behind before that.
    "grpc.keepalive_time_ms": 6_000,
    "grpc.keepalive_timeout_ms": 15_000,
    "grpc.http2.ping_timeout_ms": 15_000,
    "grpc.min_reconnect_backoff_ms": 5_000,  # Despite its name, the time allowed for connecting.
}
# Verdicts on the update. Any other failure is that of one replica, or of the way to it.
_REFUSALS = (
    errors.InvalidRequestError,
    errors.CorruptUpdateError,
    errors.PreconditionError,
    errors.ConflictError,
)


class RelayWriter:
    """Writes one sender's batches to the replicas from `position` on. No method blocks.

    A thread of its own calls `notify` whenever one of the attributes has changed.
    """

    def __init__(
        self, relay: Relay, position: int, sender: int, notify: Callable[[], object]
    ) -> None:
        self.sent = self.confirmed = 0
        self.opened = False
        """Every replica that follows has answered. None is passed over before that."""
        self.refusal: errors.RolloutError | None = None
        self.lost: str | None = None
        """Why nothing is written any more, if no replica has refused."""
        self._relay, self._sender, self._notify = relay, sender, notify
        self._held: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._channel: grpc.Channel | None = None
        self._closed = False
        threading.Thread(target=self._run, args=[position], name="relay", daemon=True).start()

    def send(self, message: bytes) -> None:
        """`message` is a serialised request that holds a batch."""
        with self._changed:
            self.sent += 1
            if not self._closed:
                self._held.append(message)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._held.clear()
        self._hang_up()

    def _run(self, position: int) -> None:
        reason = "No replica follows."
        # Each gets a second try, since a replica that is passed over has to start again.
        for address in (each for each in self._relay.addresses[position:] for _ in range(2)):
            try:
                self._write_to(address)
            except grpc.RpcError as failure:
                error = error_from_status(failure)
                reason = f"The replica at {address} failed: {error}"
                if isinstance(error, _REFUSALS):
                    self.refusal = error
            finally:
                self._hang_up()
            if self.refusal or self._closed or not self.opened:
                break
        self.close()
        self.lost = None if self.refusal else reason
        self._notify()

    def _write_to(self, address: str) -> None:
        with self._changed:
            if self._closed:
                return
            channel = self._channel = self._connect(address)
            method: grpc.StreamStreamMultiCallable[bytes, pb.RelayWeightsResponse]
            method = channel.stream_stream(
                f"/{SERVICE}/{METHOD}", None, pb.RelayWeightsResponse.FromString
            )
            headers = (
                ("authorization", f"Bearer {self._relay.ticket}"),
                (SENDER_HEADER, str(self._sender)),
                (FIRST_HEADER, str(self.confirmed)),
            )
            replies = method(self._messages(channel, self.confirmed), metadata=headers)
        for reply in replies:
            with self._changed:
                while self._held and self.confirmed < reply.confirmed_batches:
                    self._held.popleft()
                    self.confirmed += 1
                self.opened = True
            self._notify()

    def _messages(self, channel: grpc.Channel, first: int) -> Iterator[bytes]:
        for number in itertools.count(first):
            with self._changed:
                while number >= self.sent and self._channel is channel:
                    self._changed.wait()
                if self._closed or self._channel is not channel:
                    return
                # The replica has had it from another, but counts on getting every number.
                message = self._held[number - self.confirmed] if number >= self.confirmed else b""
            yield message

    def _connect(self, address: str) -> grpc.Channel:
        options = list(_OPTIONS.items())
        if not self._relay.certificate:
            return grpc.insecure_channel(address, options)
        credentials = grpc.ssl_channel_credentials(self._relay.certificate)
        name = ("grpc.ssl_target_name_override", CERTIFIED_NAME)
        return grpc.secure_channel(address, credentials, [*options, name])

    def _hang_up(self) -> None:
        with self._changed:
            channel, self._channel = self._channel, None
            self._changed.notify_all()
        if channel:
            channel.close()
