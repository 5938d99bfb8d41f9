"""A server that a trainer runs for itself, as a child process."""

import os
import re
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from rollout_grpc.core.errors import StartupError

_READY = re.compile(r"^Listening on (\S+)\n", re.MULTILINE)
_STOP_SECONDS = 10

# A server exits when the last holder of its standard input closes it, which the system does for a
# killed trainer. A forked child, such as a dataset worker, must not be a second holder.
_lifelines: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _drop_lifelines() -> None:
    for pipe in _lifelines:
        pipe.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_lifelines)


class LocalServer:
    """Starts `python -m rollout_grpc.serve` on a free port, and waits until it listens."""

    def __init__(self, flags: Sequence[str], log: Path, timeout: float) -> None:
        self._log = log
        command = [sys.executable, "-m", "rollout_grpc.serve", "--port", "0", "--exit-with-stdin"]
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [*command, *flags],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                # Ctrl-C goes to the trainer alone, which stops its worker before the server.
                start_new_session=True,
            )
        assert self._process.stdin is not None
        self._lifeline = self._process.stdin
        _lifelines.add(self._lifeline)
        try:
            self.address = self._wait_for_address(timeout)
        except BaseException:
            self._process.kill()
            self.stop()
            raise

    def obituary(self) -> str | None:
        """How the server ended, or None while it runs."""
        if (status := self._process.poll()) is None:
            return None
        last_lines = "\n".join(self._output().splitlines()[-10:])
        return f"The rollout server exited with status {status}. {self._log} ends:\n{last_lines}"

    def stop(self) -> None:
        self._lifeline.close()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _wait_for_address(self, timeout: float) -> str:
        deadline = time.monotonic() + timeout
        while not (ready := _READY.search(self._output())):
            if obituary := self.obituary():
                raise StartupError(obituary)
            if time.monotonic() > deadline:
                raise StartupError(
                    f"The rollout server did not start within {timeout:g} s. "
                    f"See {self._log}, or raise vllm_server_timeout."
                )
            time.sleep(0.05)
        return ready[1]

    def _output(self) -> str:
        with self._log.open(encoding="utf-8", errors="replace") as log:
            log.seek(self._log_start)
            return log.read()
