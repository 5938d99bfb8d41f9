"""The one path from every RPC of ours to its method, and from every failure to a status."""

import asyncio
import logging
from collections import Counter
from contextlib import aclosing
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, MethodDescriptor
from google.protobuf.message import DecodeError, Message

from rollout_grpc.core.errors import (
    InvalidRequestError,
    RolloutError,
    ServerError,
    UnavailableError,
)
from rollout_grpc.server.grpc.servicer import Servicer
from rollout_grpc.server.grpc.weights import UNPARSED_RPCS
from rollout_grpc.v1 import episodes_pb2
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.bulk import check_bulk
from rollout_grpc.wire.statuses import error_to_status

SERVICE = pb.DESCRIPTOR.services_by_name["RolloutService"]
EPISODE_SERVICE = episodes_pb2.DESCRIPTOR.services_by_name["EpisodeService"]
SERVICES = (SERVICE, EPISODE_SERVICE)
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_log = logging.getLogger(__name__)
_HELP_TO_DRAIN = ("Abort", "Resume", "Wake", "CloseEpisode")
_HANDLER_KINDS = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class Dispatcher:
    """Built from the services' descriptors, because gRPC wants its handlers before it listens,
    and we listen before there is a model to serve."""

    def __init__(self) -> None:
        self.errors: Counter[str] = Counter()
        """The calls that we ended with an error, by the name of its status code."""
        self._servicer: Servicer | None = None
        self._refusal: str | None = "The model is still loading."
        self._open_calls = 0
        self._idle = asyncio.Event()
        self._idle.set()

    def add_to(self, server: grpc.aio.Server) -> None:
        for service in SERVICES:
            handlers = {method.name: self._handler(method) for method in service.methods}
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.full_name, handlers)]
            )

    def open(self, servicer: Servicer) -> None:
        self._servicer, self._refusal = servicer, None

    def close(self, reason: str) -> None:
        """Refuses new calls. Those that are open go on."""
        self._refusal = reason

    async def drained(self) -> None:
        await self._idle.wait()

    async def fail(self, context: Context, error: RolloutError) -> NoReturn:
        status = error_to_status(error)
        self.errors[status.code.name] += 1
        await context.abort_with_status(status)

    def _handler(self, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        name, streams_replies = method.name, method.server_streaming
        implementation = getattr(Servicer, name)

        async def handle(request: Any, context: Context) -> Any:
            self._open_calls += 1
            self._idle.clear()
            try:
                if self._servicer is None or (self._refusal and name not in _HELP_TO_DRAIN):
                    raise UnavailableError(self._refusal)
                message = request if name in UNPARSED_RPCS else _parse(request, method.input_type)
                result = implementation(self._servicer, message, context)
                if not streams_replies:
                    return await result
                # Left to gRPC, a generator whose call is cancelled during a write is not closed,
                # and its samples run on until the garbage collector finds it.
                async with aclosing(result) as replies:
                    async for reply in replies:
                        await context.write(reply)
                return None
            except (Exception, asyncio.CancelledError) as error:
                task = asyncio.current_task()
                if context.done() or (task is not None and task.cancelling()):
                    raise asyncio.CancelledError from None
                await self.fail(context, _as_rollout_error(name, error))
            finally:
                self._open_calls -= 1
                if not self._open_calls:
                    self._idle.set()

        serialize = message_factory.GetMessageClass(method.output_type).SerializeToString
        return _HANDLER_KINDS[method.client_streaming, streams_replies](handle, None, serialize)


def _parse(raw: bytes, kind: Descriptor) -> Message:
    """Left to gRPC, bytes that are not a message would count as our own failure."""
    try:
        check_bulk(raw, kind)
        return message_factory.GetMessageClass(kind).FromString(raw)
    except DecodeError as error:
        raise InvalidRequestError(f"The bytes are not a valid {kind.name}: {error}") from None


def _as_rollout_error(rpc: str, error: BaseException) -> RolloutError:
    if isinstance(error, RolloutError):
        return error
    if isinstance(error, asyncio.CancelledError):
        # Let through, it would end the handler without a status, and leave the caller waiting.
        return UnavailableError("The server gave up the call.")
    if isinstance(error, grpc.aio.InternalError):
        return UnavailableError("The connection broke.")
    _log.error("%s failed", rpc, exc_info=error)
    return ServerError(f"{rpc} failed with {type(error).__name__}: {error}")
