"""A server that a trainer runs for itself, as a child process."""

import os
import re
import secrets
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from rollout_client.training.retry import TIMEOUT
from rollout_grpc.core.errors import StartupError

_READY = re.compile(r"^Listening on (\S+)\n", re.MULTILINE)
_HTTP = re.compile(r"^HTTP on (\S+)", re.MULTILINE)
_STOP_SECONDS = 10
# With these, a server would take itself for one of the trainer's ranks.
_OF_THE_LAUNCHER = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|ACCELERATE|FSDP)_.*"
)

# A server exits when the last holder of its standard input closes it, which the system does for a
# killed trainer. A forked child, such as a dataset worker, must not be a second holder.
_stdin_pipes: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _drop_stdin_pipes() -> None:
    for pipe in _stdin_pipes:
        pipe.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_stdin_pipes)


class LocalServer:
    """Starts `python -m rollout_grpc.serve` on a free port, and returns at once.

    It ends with `stop`, or with this process. Its output is appended to `log`, and `env` is added
    to its environment. `python` names another interpreter than ours, for a trainer whose packages
    conflict with the server's. It is guarded by a random `token` and `write_token`. Those that
    `env` has as ROLLOUT_TOKEN and ROLLOUT_WRITE_TOKEN take their place.
    """

    def __init__(
        self,
        flags: Sequence[str],
        log: str | os.PathLike[str],
        timeout: float,
        env: Mapping[str, str] | None = None,
        *,
        python: str | os.PathLike[str] | None = None,
    ) -> None:
        self._env = dict(env or {})
        self.token = self._env.setdefault("ROLLOUT_TOKEN", secrets.token_urlsafe(32))
        self.write_token = self._env.setdefault("ROLLOUT_WRITE_TOKEN", secrets.token_urlsafe(32))
        self.address = ""
        self.url = ""
        """Of its HTTP port, if it has one."""
        self._flags = ["--port", "0", "--exit-with-stdin", *flags]
        self._python = os.fspath(python or sys.executable)
        self._log = Path(log)
        self._timeout = timeout
        self._start()

    def wait_until_listening(self) -> None:
        """Sets `address` and `url`."""
        deadline = time.monotonic() + self._timeout
        while not (ready := _READY.search(output := self._output())):
            if exit_report := self.exit_report():
                raise StartupError(exit_report)
            if time.monotonic() > deadline:
                raise StartupError(
                    f"The rollout server did not start within {self._timeout:g} s. "
                    f"See {self._log}, or raise {TIMEOUT}."
                )
            time.sleep(0.05)
        self.address = ready[1]
        if http := _HTTP.search(output):
            self.url = http[1]

    def restart(self) -> None:
        """On the same ports, because the worker holds them."""
        self.stop()
        for flag, place in (("--port", self.address), ("--http-port", self.url)):
            if (port := place.rpartition(":")[2]).isdigit():
                self._flags += [flag, port]
        self._start()
        self.wait_until_listening()

    def exit_report(self) -> str | None:
        """How the server ended, or None while it runs."""
        if (status := self._process.poll()) is None:
            return None
        last_lines = "\n".join(self._output().splitlines()[-10:])
        return f"The rollout server exited with status {status}. {self._log} ends:\n{last_lines}"

    def stop(self) -> None:
        self._stdin.close()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        # Any user of the machine can read a command line, but not an environment.
        env = {k: v for k, v in os.environ.items() if not _OF_THE_LAUNCHER.fullmatch(k)}
        env |= self._env
        with self._log.open("ab") as output:
            self._log_start = output.tell()
            try:
                self._process = _spawn(self._python, self._flags, output, env)
            except OSError as error:
                raise StartupError(f"The server's interpreter cannot be run: {error}") from None
        assert self._process.stdin is not None
        self._stdin = self._process.stdin
        _stdin_pipes.add(self._stdin)

    def _output(self) -> str:
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")


def _spawn(
    python: str, arguments: Sequence[str], output: IO[bytes], env: dict[str, str]
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [python, "-m", "rollout_grpc.serve", *arguments],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=env,
        # Ctrl-C goes to the trainer alone, which stops its worker before the server.
        start_new_session=True,
    )
