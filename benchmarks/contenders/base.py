"""What every contender does."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Completion, Job, Tokens, play


@dataclass
class Setup:
    model: str
    device: str
    threads: int


class Contender:
    note = ""
    """What it chose for this machine."""

    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        raise NotImplementedError

    def score(self, sequences: list[Tokens]) -> list[Completion]:
        raise NotImplementedError

    def run(self, job: Job) -> tuple[float, list[Completion]]:
        return play(job, self)

    def process_id(self) -> int:
        """Of the process that holds the model."""
        return os.getpid()

    def peak_bytes(self) -> int:
        """The peak resident memory since the last call. 0 where there is no /proc."""
        folder = Path("/proc", str(self.process_id()))
        if not folder.exists():
            return 0
        (peak,) = re.findall(r"VmHWM:\s+(\d+)", (folder / "status").read_text())
        (folder / "clear_refs").write_text("5")
        return int(peak) * 1024
