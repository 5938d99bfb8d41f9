"""uvicorn, as a task on the server's own event loop."""

import asyncio
import contextlib
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from rollout_grpc.server.http.admission import Admission
from rollout_grpc.server.http.listener import Listener
from rollout_grpc.server.http.middleware import RequestMiddleware

# Longer than clients keep an idle connection, or they would now and then send into a closed one.
_KEEP_ALIVE_SECONDS = 120


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the process's business."""
        yield


class HttpServer:
    def __init__(self, app: ASGIApp, admission: Admission) -> None:
        config = uvicorn.Config(
            RequestMiddleware(app, admission),
            interface="asgi3",
            lifespan="off",
            ws="none",
            # The middleware logs our faults. uvicorn would add a line for each of a client's.
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        self._server = _Server(config)

    async def start(self, listener: Listener) -> None:
        self._server.config.ssl = listener.ssl
        self._task = asyncio.create_task(self._server.serve(listener.sockets))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._task
        # Those whose clients have stopped reading.
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
