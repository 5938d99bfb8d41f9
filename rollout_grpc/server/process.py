"""The life of a server process: listen, load, serve, stop."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollout_grpc.backend import Backend
from rollout_grpc.core.credentials import READ_TOKEN_VARIABLE, WRITE_TOKEN_VARIABLE
from rollout_grpc.core.errors import StartupError
from rollout_grpc.server.access import Access
from rollout_grpc.server.announcement import announcement
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.extras import ExtraOptions, Extras
from rollout_grpc.server.grpc.server import GrpcServer
from rollout_grpc.server.stopping import stop_requests
from rollout_grpc.server.tls import Tls

PROGRESS_SECONDS = 10.0
# Long enough for the calls that a broken backend has failed to pass that on.
_FAILURE_GRACE_SECONDS = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessOptions:
    endpoint: Endpoint
    access: Access
    tls: Tls | None
    allow_unauthenticated: bool
    grace_seconds: float
    exit_with_stdin: bool
    extras: ExtraOptions

    def __post_init__(self) -> None:
        if not (self.access.guarded or self.allow_unauthenticated or self.endpoint.is_local):
            raise StartupError(
                f"Whoever can reach {self.endpoint} could replace the weights. Set "
                f"{READ_TOKEN_VARIABLE} or {WRITE_TOKEN_VARIABLE}, or pass --allow-unauthenticated."
            )


async def run(options: ProcessOptions, load: Callable[[], Backend]) -> None:
    """Serves what the blocking `load` returns until told to stop. Raises if it breaks down."""
    stopping = stop_requests(options.grace_seconds, exit_with_stdin=options.exit_with_stdin)
    server = GrpcServer(options.access, options.tls)
    extras = Extras(options.extras, options.access, options.tls, grpc_errors=server.errors, say=say)
    endpoint = await server.start(options.endpoint)
    backend, grace, reason = None, 0.0, "The server is stopping."
    try:
        await extras.start(endpoint)
        backend = await _load(load, stopping)
        if backend is not None:
            # A full collection walks everything that torch and transformers imported, which stops
            # every call for a noticeable time.
            gc.freeze()
            await server.serve(extras.serve(backend), extras, extras.roots.weights)
            say(announcement(endpoint, options.access, options.tls))
            failure = asyncio.create_task(backend.failure())
            await _first_of(stopping, failure)
            if not failure.cancel():
                grace, reason = _FAILURE_GRACE_SECONDS, str(failure.result())
                raise failure.result()
            grace = stopping.result()
            say(f"Stopping. Open calls have {grace:g} s to end; a second signal exits at once.")
    finally:
        await asyncio.gather(server.stop(grace, reason), extras.stop(grace))
        if backend is not None:
            await backend.close()
    if backend is None:
        # A load cannot be interrupted, and finalising the interpreter under it can crash.
        os._exit(0)


def say(line: str) -> None:
    # The reader may be a parent that has died, which must not keep us from stopping cleanly.
    with contextlib.suppress(OSError):
        os.write(1, f"{line}\n".encode(errors="backslashreplace"))


async def _load(load: Callable[[], Backend], stopping: asyncio.Future[float]) -> Backend | None:
    """None if we were told to stop first."""
    loading = asyncio.get_running_loop().run_in_executor(None, load)
    started = time.monotonic()
    while True:
        await _first_of(loading, stopping, seconds=PROGRESS_SECONDS)
        if loading.done():
            return loading.result()
        if stopping.done():
            return None
        say(f"Still loading after {time.monotonic() - started:.0f} s")


async def _first_of(*futures: asyncio.Future[Any], seconds: float | None = None) -> None:
    await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
