"""The gRPC server: our service, with standard health and reflection beside it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rollout_grpc.core.errors import StartupError
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.routes import SERVICE, Routes
from rollout_grpc.server.servicer import Servicer
from rollout_grpc.wire.channel_options import SERVER_OPTIONS

if TYPE_CHECKING:  # It imports torch, which waits until the server listens.
    from rollout_grpc.engine.backend import Backend


class GrpcServer:
    """Listens from `start` on. Until `serve` gives it a backend, health says NOT_SERVING and
    calls get UNAVAILABLE. Make it on the loop that will run it."""

    def __init__(self) -> None:
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._routes = Routes()
        self._routes.add_to(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            (SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server
        )

    async def start(self, endpoint: Endpoint) -> Endpoint:
        """Returns the endpoint with its real port."""
        endpoint.check_free()
        try:
            port = self._server.add_insecure_port(quote(str(endpoint), safe="/:[]"))
        except RuntimeError:
            raise StartupError(f"Cannot listen on {endpoint}. Choose another address.") from None
        await self._set_health(serving=False)
        await self._server.start()
        return endpoint if endpoint.socket_path else replace(endpoint, port=port)

    async def serve(self, backend: Backend) -> None:
        self._routes.servicer = Servicer(backend)
        await self._set_health(serving=True)

    async def stop(self, grace: float | None = None) -> None:
        """Refuses new calls, and cancels those that are still running after `grace` seconds."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace)

    async def _set_health(self, *, serving: bool) -> None:
        reply = health_pb2.HealthCheckResponse
        for service in ("", SERVICE.full_name):
            await self._health.set(service, reply.SERVING if serving else reply.NOT_SERVING)
