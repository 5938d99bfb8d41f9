"""The life of a server process: listen, load, serve, stop."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import json
import os
import shlex
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc_server import GrpcServer
from rollout_grpc.server.routes import SERVICE

if TYPE_CHECKING:  # It imports torch, which waits until the server listens.
    from rollout_grpc.engine.backend import Backend

STOP_GRACE_SECONDS = 1.0
PROGRESS_SECONDS = 10.0


async def run(endpoint: Endpoint, load: Callable[[], Backend], *, exit_with_stdin: bool) -> None:
    """Serves what the blocking `load` returns, until a signal or the end of standard input."""
    stopping = _stop_requests(exit_with_stdin)
    server = GrpcServer()
    endpoint = await server.start(endpoint)
    backend = None
    try:
        backend = await _load(load, stopping)
        if backend is None:
            # A load cannot be interrupted, and finalising the interpreter under it can crash.
            await server.stop()
            os._exit(0)
        # A full collection walks everything that torch and transformers imported, which stops
        # every call for a noticeable time.
        gc.freeze()
        await server.serve(backend)
        _announce(endpoint)
        await stopping
        say("Stopping")
    finally:
        await server.stop(STOP_GRACE_SECONDS)
        if backend is not None:
            await backend.close()


def say(line: str) -> None:
    # The reader may be a parent that has died, which must not keep us from stopping cleanly.
    with contextlib.suppress(OSError):
        os.write(1, f"{line}\n".encode(errors="backslashreplace"))


def _stop_requests(exit_with_stdin: bool) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    stopping: asyncio.Future[None] = loop.create_future()

    def stop() -> None:
        if not stopping.done():
            stopping.set_result(None)

    def stop_when_stdin_ends() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            loop.call_soon_threadsafe(stop)

    for number in (signal.SIGINT, signal.SIGTERM):
        try:
            loop.add_signal_handler(number, stop)
        except NotImplementedError:  # Windows
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
    if exit_with_stdin:
        threading.Thread(target=stop_when_stdin_ends, name="stdin", daemon=True).start()
    return stopping


async def _load(load: Callable[[], Backend], stopping: asyncio.Future[None]) -> Backend | None:
    """None if we were told to stop first."""
    loading = asyncio.get_running_loop().run_in_executor(None, load)
    either: list[asyncio.Future[Any]] = [loading, stopping]
    started = time.monotonic()
    while True:
        await asyncio.wait(either, timeout=PROGRESS_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            return loading.result()
        if stopping.done():
            return None
        say(f"Still loading after {time.monotonic() - started:.0f} s")


def _announce(endpoint: Endpoint) -> None:
    if not endpoint.is_local:
        say("Warning: whoever can reach this address can use the model and replace its weights.")
    say(f"Listening on {endpoint}\nTry: {grpcurl_line(endpoint)}")


def grpcurl_line(endpoint: Endpoint) -> str:
    if endpoint.socket_path:
        target = f"unix://{quote(endpoint.socket_path)}"
    else:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(endpoint.host, endpoint.host)
        target = str(replace(endpoint, host=host))
    request = json.dumps({"prompt": "Once upon", "sampling": {"max_tokens": 16}})
    method = f"{SERVICE.full_name}/Generate"
    return shlex.join(["grpcurl", "-plaintext", "-d", request, target, method])
