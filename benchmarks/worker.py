"""Keeps one contender in a process of its own, so that it has its own threads and memory."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.contenders.base import Contender, Setup
from benchmarks.workloads import Completion, Job


@dataclass
class Outcome:
    per_second: float
    peak_bytes: int
    completions: list[Completion]


class Worker:
    """`recipe` is "module:Class" under `contenders`, and then the class's further arguments."""

    def __init__(self, recipe: list[str], setup: Setup, python: str = sys.executable) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", json.dumps(asdict(setup)), *recipe],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=Path(__file__).parents[1],
            env=os.environ | {"OMP_NUM_THREADS": str(setup.threads)},
        )
        self.note: str = self._receive()

    def run(self, job: Job) -> Outcome:
        print(json.dumps(asdict(job)), file=self._process.stdin, flush=True)
        seconds, peak_bytes, completions = self._receive()
        return Outcome(job.units / seconds, peak_bytes, [Completion(**c) for c in completions])

    def close(self) -> None:
        self._process.communicate()
        self._log.close()

    def _receive(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        raise RuntimeError(f"A contender failed:\n{self._log.read()[-4000:]}")


def _serve(setup: str, target: str, *arguments: str) -> None:
    # Libraries print, so the replies take standard output for themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module, name = target.split(":")
    make = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), name)
    contender: Contender = make(Setup(**json.loads(setup)), *arguments)
    print(json.dumps(contender.note), file=replies)
    for line in sys.stdin:
        seconds, completions = contender.run(Job(**json.loads(line)))
        reply = [seconds, contender.peak_bytes(), [asdict(c) for c in completions]]
        print(json.dumps(reply), file=replies)
    os._exit(0)  # Some peers leave threads that never end.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
