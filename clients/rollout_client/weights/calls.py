"""The RPCs under a push, with the waiting and the errors that they need."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import grpc

from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.cancellation import Cancellation
from rollout_grpc.core.errors import ServerError
from rollout_grpc.core.weights import ServedWeights, TensorSpec, WeightUpdate
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire import cuda_ipc, relay
from rollout_grpc.wire.shared_memory import RESPONSE_HEADER
from rollout_grpc.wire.weights import (
    served_weights_from_messages,
    spec_to_message,
    update_from_message,
)

_METHOD = f"/{pb.DESCRIPTOR.services_by_name['RolloutService'].full_name}/StreamWeights"
_QUEUED_MESSAGES = 2
_POLL_SECONDS = 0.0002


def describe_weights(
    connection: Connection,
    attempts: Attempts,
    cancellation: Cancellation,
    *,
    digests: bool = False,
    adapter: str = "",
    checkpoint: bool = False,
    slices: Sequence[TensorSpec] = (),
) -> ServedWeights:
    request = pb.DescribeWeightsRequest(
        digests=digests, adapter=adapter, checkpoint=checkpoint, slices=map(spec_to_message, slices)
    )
    while True:
        call = connection.stub.DescribeWeights(request, attempts.remaining(), connection.metadata)
        cancellation.watch(call)
        try:
            return served_weights_from_messages(list(call))
        except grpc.RpcError as error:
            cancellation.check(wait=attempts.pause_after(error))
        finally:
            call.cancel()


class UpdateCall:
    """One `StreamWeights` call, written to from the caller's thread.

    gRPC pulls requests on a thread of its own, where a trainer's tensors must not be gathered
    and where an exception would be lost. So all it pulls from is a short queue.
    """

    def __init__(self, connection: Connection, seconds: float | None) -> None:
        self._connection = connection
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_QUEUED_MESSAGES)
        # The generated stub would serialise messages that are bytes already.
        method: grpc.StreamUnaryMultiCallable[bytes, pb.StreamWeightsResponse]
        method = connection.channel.stream_unary(_METHOD, None, pb.StreamWeightsResponse.FromString)
        self._call = method.future(self._requests(), seconds, connection.metadata)
        self._call.add_done_callback(self._wake_both_ends)
        self.ring_name = self.gpu_offer = ""
        self.commit_sent = self.may_relay = False

    @classmethod
    def open(
        cls,
        connection: Connection,
        manifest: pb.WeightManifest,
        attempts: Attempts,
        cancellation: Cancellation,
    ) -> Self:
        """Returns once the server has given this sender its turn. Until then, retrying is safe."""
        while True:
            call = cls(connection, attempts.remaining())
            cancellation.watch(call._call)
            try:
                call._begin(manifest)
            except grpc.RpcError as error:
                cancellation.check(wait=attempts.pause_after(error))
            except BaseException:
                call.close()
                raise
            else:
                return call

    def send(self, message: bytes) -> None:
        self._room.acquire()
        self.check_running()
        self._queue.put(message)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.check_running()
            time.sleep(_POLL_SECONDS)

    def check_running(self) -> None:
        if self._call.done():
            self._result("receiving new weights")
            raise ServerError(f"The server at {self._connection.address} answered too early.")

    def commit(self) -> WeightUpdate:
        self.send(pb.StreamWeightsRequest(commit=pb.WeightCommit()).SerializeToString())
        self.commit_sent = True
        self._queue.put(None)
        return update_from_message(self._result("checking and committing new weights"))

    def close(self) -> None:
        self._call.cancel()

    def _begin(self, manifest: pb.WeightManifest) -> None:
        self._queue.put(pb.StreamWeightsRequest(manifest=manifest).SerializeToString())
        headers = dict(self._call.initial_metadata() or ())
        if RESPONSE_HEADER not in headers:
            self._queue.put(None)
            self._result_or_rpc_error()
        self.ring_name = str(headers.get(RESPONSE_HEADER, ""))
        self.gpu_offer = str(headers.get(cuda_ipc.RESPONSE_HEADER, ""))
        self.may_relay = relay.RESPONSE_HEADER in headers

    def _requests(self) -> Iterator[bytes]:
        while (message := self._queue.get()) is not None:
            yield message
            self._room.release()

    def _wake_both_ends(self, _: object) -> None:
        self._queue.put(None)
        self._room.release()

    def _result(self, doing: str) -> pb.StreamWeightsResponse:
        try:
            return self._result_or_rpc_error()
        except grpc.RpcError as error:
            raise self._connection.error(error, doing) from None

    def _result_or_rpc_error(self) -> pb.StreamWeightsResponse:
        try:
            return self._call.result()
        except grpc.FutureCancelledError:
            raise ServerError("The update was cancelled.") from None
