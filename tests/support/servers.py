"""Real server processes on loopback."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import forking


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    address: str = ""

    @property
    def output(self):
        """What it has written so far, to standard output and standard error."""
        return self.log.read_text(errors="replace")

    def wait_for(self, pattern, seconds=240):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output, re.MULTILINE)
            assert match or not exited, f"The server exited:\n{self.output}"
            return match

        return wait_until(found, seconds)


def wait_until(condition, seconds=20):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still false after {seconds} s."
        time.sleep(0.02)
    return value


def server_command(model, *flags, python=sys.executable):
    """Later flags override earlier ones. A model of None leaves the server to its default."""
    defaults = ["--port", "0", "--threads", "1", "--dtype", "float32"]
    if model is not None:
        defaults += ["--model", model]
    return [str(part) for part in (python, "-m", "rollout_grpc.serve", *defaults, *flags)]


@contextlib.contextmanager
def starting_server(model, *flags, python=None, env=None, cwd=None):
    """Does not wait for the model. The server dies with the test run, however that ends.

    It is forked with its imports done. Name a `python` to have a new interpreter start it.
    """
    command = server_command(model, "--exit-with-stdin", *flags, python=python or sys.executable)
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        if python is None and forking.available():
            process = forking.ForkedProcess(command[2], command[3:], log, env, cwd)
        else:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, cwd=cwd
            )
        try:
            yield (server := Server(process, Path(log.name)))
        except Exception as error:
            error.add_note(f"The end of the server's output:\n{server.output[-3000:]}")
            raise
        finally:
            process.stdin.close()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextlib.contextmanager
def running_server(model, *flags, **options):
    """Runs `python -m rollout_grpc.serve` on a free port until the block ends."""
    with starting_server(model, *flags, **options) as server:
        server.address = server.wait_for(r"^Listening on (.+)\n")[1]
        yield server


def wait_until_held_back(client, after=0):
    """Until the count of sampled tokens, having passed `after`, stands still. Gives that count."""

    def still():
        before = client.info().counters.generated_tokens
        time.sleep(0.5)
        return after < before == client.info().counters.generated_tokens and before

    return wait_until(still, 60)
