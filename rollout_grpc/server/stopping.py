"""The ways in which a server process is told to stop."""

import asyncio
import contextlib
import os
import signal
import threading

# The parent has gone or wants it gone, so nobody is left to wait for a result.
_ORPHAN_GRACE_SECONDS = 1.0


def stop_requests(grace_seconds: float, *, exit_with_stdin: bool) -> asyncio.Future[float]:
    """Resolves to the seconds that open calls may still take. A second signal ends the process."""
    loop = asyncio.get_running_loop()
    stopping: asyncio.Future[float] = loop.create_future()
    signalled = False

    def stop(grace: float) -> None:
        if not stopping.done():
            stopping.set_result(grace)

    def on_signal(number: int) -> None:
        nonlocal signalled
        if signalled:
            os._exit(128 + number)
        signalled = True
        stop(grace_seconds)

    def stop_when_stdin_ends() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            loop.call_soon_threadsafe(stop, min(grace_seconds, _ORPHAN_GRACE_SECONDS))

    for number in (signal.SIGINT, signal.SIGTERM):
        try:
            loop.add_signal_handler(number, on_signal, number)
        except NotImplementedError:  # Windows
            signal.signal(number, lambda caught, _: loop.call_soon_threadsafe(on_signal, caught))
    if exit_with_stdin:
        threading.Thread(target=stop_when_stdin_ends, name="stdin", daemon=True).start()
    return stopping
