"""The real gRPC server over a backend that replays a script, for faults that no model produces."""

import asyncio
import contextlib
import functools
import threading

from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.weights import DType
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc.server import GrpcServer

HANG = object()
INFO = ServerInfo(
    model="scripted",
    dtype=DType.BFLOAT16,
    max_model_len=1,
    vocab_size=2,
    policy_version=3,
    running_sequences=4,
    waiting_sequences=5,
    kv_cache_tokens=7,
    kv_cache_tokens_used=6,
)


class ScriptedBackend:
    """Each call plays the next list of `script`: it yields pieces, raises errors, or hangs."""

    weights = None

    def __init__(self):
        self.script = []
        self.infos = [INFO]  # Played in turn. The last one stays.
        self.requests = []
        self.open_calls = 0

    async def info(self):
        info = self.infos.pop(0) if len(self.infos) > 1 else self.infos[0]
        if isinstance(info, BaseException):
            raise info
        return info

    async def generate(self, request):
        self.requests.append(request)
        self.open_calls += 1
        try:
            for step in self.script.pop(0):
                if isinstance(step, BaseException):
                    raise step
                if step is HANG:
                    await asyncio.Event().wait()
                yield step
        finally:
            self.open_calls -= 1

    score = generate

    async def abort(self, request_id):
        return 0


class ScriptedServer:
    def __init__(self, loop):
        self.backend = ScriptedBackend()
        self.address = None
        self._loop = loop
        self._server = None

    def start(self, host="127.0.0.1", port=0, *, loaded=True, access=None, tls=None):
        async def start():
            self._server = GrpcServer(access, tls)
            return await self._server.start(Endpoint.parse(host, port))

        self.endpoint = self._run(start())
        self.address = str(self.endpoint)
        if loaded:
            self.finish_loading()
        return self

    @property
    def errors(self):
        return self._server.errors

    def finish_loading(self):
        self._run(self._server.serve(self.backend))

    def stop(self):
        if self._server:
            self._run(self._server.stop())

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(20)


@contextlib.contextmanager
def scripted_server():
    """Yields a server that is yet to be started."""
    loop = _background_loop()
    server = ScriptedServer(loop)
    try:
        yield server
    finally:
        server.stop()


@functools.cache
def _background_loop():
    # It is never closed, because gRPC's poller goes on posting to every loop that it has met.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="scripted", daemon=True).start()
    return loop
