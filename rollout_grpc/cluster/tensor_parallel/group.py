"""The other ranks' processes, as rank 0 sees them."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, replace

from rollout_grpc.cluster.tensor_parallel.channel import Channel
from rollout_grpc.core.errors import StartupError
from rollout_grpc.engine.options import EngineOptions

SILENT_SECONDS = 120.0
"""Once all ranks have loaded, one that keeps the others waiting for so long ends the group."""


@dataclass(frozen=True)
class Membership:
    options: EngineOptions
    rank: int
    size: int
    folder: str
    """Where the ranks meet."""


class Group:
    """Starts ranks 1 and up. They end when it is closed, or when this process ends in any way.

    Each has a channel for the engine's thread, and another for the weights' thread.
    """

    def __init__(self, options: EngineOptions, size: int) -> None:
        if options.runner == "native":
            raise StartupError("--tensor-parallel needs the flat runner. Leave --runner out.")
        if sys.platform == "win32":
            raise StartupError("--tensor-parallel does not run on Windows.")
        options = replace(options, runner="flat")
        self.membership = Membership(options, 0, size, tempfile.mkdtemp(prefix="rollout-ranks-"))
        self.steps: list[Channel] = []
        self.weights: list[Channel] = []
        self.broken: Future[str] = Future()
        self.broken.set_running_or_notify_cancel()  # So that no waiter's cancellation reaches it.
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(1, size):
            self._start(rank)

    def expect_prompt_answers(self) -> None:
        for channel in (*self.steps, *self.weights):
            channel.socket.settimeout(SILENT_SECONDS)

    def end(self, reason: str) -> str:
        """Ends every other rank, which frees whoever waits for one. Returns the first reason."""
        with contextlib.suppress(InvalidStateError):
            self.broken.set_result(reason)
        for process in self._processes:
            process.kill()
        shutil.rmtree(self.membership.folder, ignore_errors=True)
        return self.broken.result()

    def _start(self, rank: int) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        numbers = [end.fileno() for end in theirs]
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", *map(str, numbers)],
            stdin=subprocess.DEVNULL,
            pass_fds=numbers,
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            # Ctrl-C is for the server, which still needs its ranks while it drains.
            start_new_session=True,
        )
        for end in theirs:
            end.close()
        lifeline, steps, weights = map(Channel, ours)
        lifeline.send(replace(self.membership, rank=rank))
        self._processes.append(process)
        self.steps.append(steps)
        self.weights.append(weights)

        def watch() -> None:
            try:
                reason = f"failed: {lifeline.receive()}"
            except OSError:
                reason = f"has ended, with exit code {process.wait()}."
            self.end(f"Rank {rank} of --tensor-parallel {self.membership.size} {reason}")
            process.wait()

        threading.Thread(target=watch, name=f"rank {rank}", daemon=True).start()
