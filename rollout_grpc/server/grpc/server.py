"""The gRPC server: our services, with standard health and reflection beside them."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rollout_grpc.backend import Backend
from rollout_grpc.core.errors import StartupError
from rollout_grpc.server.access import Access
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc.auth import AuthInterceptor
from rollout_grpc.server.grpc.dispatch import SERVICES, Dispatcher
from rollout_grpc.server.grpc.episodes import EpisodeHost
from rollout_grpc.server.grpc.servicer import Servicer
from rollout_grpc.server.tls import Tls
from rollout_grpc.wire.channel_options import SERVER_OPTIONS

# A call whose method has returned still has its last reply and its status to send.
_FLUSH_SECONDS = 0.5
_NAMES = tuple(service.full_name for service in SERVICES)


class GrpcServer:
    """Listens from `start` on. Until `serve` gives it a backend, health says NOT_SERVING and
    calls get UNAVAILABLE. Make it on the loop that will run it."""

    def __init__(self, access: Access | None = None, tls: Tls | None = None) -> None:
        self._tls = tls
        self._dispatcher = Dispatcher()
        self.errors = self._dispatcher.errors
        interceptors = (
            [AuthInterceptor(access, self._dispatcher.fail)] if access and access.guarded else []
        )
        self._server = grpc.aio.server(options=SERVER_OPTIONS, interceptors=interceptors)
        self._health = health.aio.HealthServicer()
        self._dispatcher.add_to(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            (*_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server
        )

    async def start(self, endpoint: Endpoint) -> Endpoint:
        """Returns the endpoint with its real port."""
        if self._tls and endpoint.socket_path:
            raise StartupError(
                "TLS is for TCP. A Unix socket is guarded by its file's permissions."
            )
        endpoint.check_free()
        target = quote(str(endpoint), safe="/:[]")
        try:
            if self._tls:
                port = self._server.add_secure_port(target, _credentials(self._tls))
            else:
                port = self._server.add_insecure_port(target)
        except RuntimeError:
            raise StartupError(f"Cannot listen on {endpoint}. Choose another address.") from None
        await self._set_health(serving=False)
        await self._server.start()
        return endpoint if endpoint.socket_path else replace(endpoint, port=port)

    async def serve(
        self,
        backend: Backend,
        episodes: EpisodeHost | None = None,
        weights_root: Path | None = None,
    ) -> None:
        self._dispatcher.open(Servicer(backend, episodes, weights_root))
        await self._set_health(serving=True)

    async def stop(
        self, grace: float | None = None, reason: str = "The server is stopping."
    ) -> None:
        """Refuses new calls, and cancels those that are still running after `grace` seconds.

        The port stays open meanwhile, so that health can say NOT_SERVING.
        """
        self._dispatcher.close(reason)
        await self._health.enter_graceful_shutdown()
        if grace:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._dispatcher.drained(), grace)
        await self._server.stop(_FLUSH_SECONDS if grace else None)

    async def _set_health(self, *, serving: bool) -> None:
        reply = health_pb2.HealthCheckResponse
        for service in ("", *_NAMES):
            await self._health.set(service, reply.SERVING if serving else reply.NOT_SERVING)


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    pair = Path(tls.key).read_bytes(), Path(tls.certificate).read_bytes()
    client_ca = None if tls.client_ca is None else Path(tls.client_ca).read_bytes()
    return grpc.ssl_server_credentials([pair], client_ca, client_ca is not None)
