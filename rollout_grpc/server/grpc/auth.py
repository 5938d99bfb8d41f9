"""Checks a gRPC call's token before any of its messages is read."""

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from rollout_grpc.core.errors import RolloutError
from rollout_grpc.server.access import Access
from rollout_grpc.server.grpc.dispatch import EPISODE_SERVICE, SERVICE, Context

_OPEN_PREFIX = f"/{health.SERVICE_NAME}/"
# Whatever is not listed here needs the write token, so a new RPC starts out guarded.
_READING = frozenset(
    {
        f"/{SERVICE.full_name}/Generate",
        f"/{SERVICE.full_name}/ScoreTopK",
        f"/{SERVICE.full_name}/GetServerInfo",
        f"/{EPISODE_SERVICE.full_name}/OpenEpisode",
        f"/{EPISODE_SERVICE.full_name}/CloseEpisode",
        f"/{reflection.SERVICE_NAME}/ServerReflectionInfo",
        # Tools try this one first, and fall back only if they are told that it does not exist.
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    }
)


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(
        self, access: Access, fail: Callable[[Context, RolloutError], Awaitable[NoReturn]]
    ) -> None:
        self._access, self._fail = access, fail

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        if not method.startswith(_OPEN_PREFIX):
            header = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
            try:
                self._access.check(str(header), write=method not in _READING)
            except RolloutError as error:
                return self._refusal(error)
        return await continuation(handler_call_details)

    def _refusal(self, error: RolloutError) -> "grpc.RpcMethodHandler[Any, Any]":
        async def refuse(requests: object, context: Context) -> None:
            await self._fail(context, error)

        # It fits a call of any kind, and does not wait for a request.
        return grpc.stream_stream_rpc_method_handler(refuse)
