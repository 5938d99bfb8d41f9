"""A whole server on a thread of the caller's process."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

from rollout_grpc.backend import Backend
from rollout_grpc.engine.options import EngineOptions as EngineOptions
from rollout_grpc.local_backend import LocalBackend
from rollout_grpc.server.access import Access
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.extras import ExtraOptions, Extras
from rollout_grpc.server.grpc.server import GrpcServer

_ANY_PORT = Endpoint("127.0.0.1", 0)
# transformers patches its own classes while it loads, so two loads at once corrupt each other.
_loading = threading.Lock()


class EmbeddedServer:
    """Serves on a free loopback port from its construction until `close`.

    `wrap` may put something between the API servers and the engine.
    """

    def __init__(
        self,
        options: EngineOptions,
        wrap: Callable[[Backend], Backend] = lambda backend: backend,
        *,
        http: bool = False,
    ) -> None:
        self.address = ""
        self.http_url: str | None = None
        self._extra_options = ExtraOptions(http_port=0 if http else None)
        self._started: Future[None] = Future()
        self._stopping: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run(options, wrap)), name="rollout-server", daemon=True
        )
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Fails the open calls, and returns once the port and the threads are gone."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._thread.join()

    async def _run(self, options: EngineOptions, wrap: Callable[[Backend], Backend]) -> None:
        try:
            with _loading:
                backend = LocalBackend.start(options, lambda _: None)
            try:
                await self._serve(wrap(backend))
            finally:
                await backend.close()
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self, backend: Backend) -> None:
        server = GrpcServer()
        extras = Extras(
            self._extra_options, Access(), None, grpc_errors=server.errors, say=lambda _: None
        )
        try:
            self.address = str(await server.start(_ANY_PORT))
            await extras.start(_ANY_PORT)
            self.http_url = extras.http_url
            await server.serve(extras.serve(backend), extras, extras.roots.weights)
            self._started.set_result(None)
            await asyncio.wrap_future(self._stopping)
        finally:
            await asyncio.gather(server.stop(), extras.stop())
            # gRPC's poller posts the end of each cancelled call to this loop, and fails if the
            # loop has closed by then.
            if handlers := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(handlers, timeout=1)
