"""What the parts share: servers on loopback, clients for them, and the tables."""

import asyncio
import contextlib
import ctypes
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.contenders.base import Contender
from benchmarks.contenders.rollout import CACHE_TOKENS
from benchmarks.report import spread
from benchmarks.workloads import Completion, Job, Tokens
from rollout_client import AsyncRolloutClient

T = TypeVar("T")


class Server:
    """It starts at once, with one thread for each engine. `address` waits until it serves."""

    def __init__(
        self, model: str, *flags: str, module: str = "rollout_grpc.serve", tree: Path | None = None
    ) -> None:
        """`tree` is a folder with another version's source."""
        command = [sys.executable, "-m", module, "--exit-with-stdin", "--model", model]
        command += ["--port=0", "--threads=1", "--device=cpu", "--dtype=float32"]
        command += [f"--kv-cache-tokens={CACHE_TOKENS}", "--status-seconds=86400", *flags]
        env = os.environ | {"PYTHONPATH": str(tree)} if tree else None
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=tree, env=env
        )
        self.process = psutil.Process(self._process.pid)
        self._address = ""

    @property
    def address(self) -> str:
        assert self._process.stdout is not None
        while not self._address:
            if not (line := self._process.stdout.readline()):
                raise RuntimeError("A server did not start. Its own error is above.")
            if " runner, since " in line:
                print(line, end="")  # Its kernels, which it has chosen by timing them.
            if line.startswith("Listening on "):
                self._address = line.split()[2]
        return self._address

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


class Sampler(Contender):
    """One call for each sample. Over several servers, it deals whole groups out in turn."""

    def __init__(self, runner: asyncio.Runner, servers: Iterable[Server]) -> None:
        self._runner = runner
        self._clients = [AsyncRolloutClient(server.address, timeout=1800) for server in servers]

    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        groups = list(dict.fromkeys(map(tuple, job.turns[0])))

        async def one(index: int, prompt: Tokens) -> Completion:
            client = self._clients[groups.index(tuple(job.turns[0][index])) % len(self._clients)]
            (sample,) = await client.generate(
                prompt, max_tokens=job.lengths[index], seed=index, ignore_eos=True
            )
            return Completion(prompt, list(sample.token_ids), list(sample.logprobs))

        async def every() -> list[Completion]:
            return await asyncio.gather(*(one(*pair) for pair in enumerate(prompts)))

        return self._runner.run(every())

    def prompt_tokens(self) -> tuple[int, int]:
        """So far: those found in a prefix cache, and all."""
        counters = [self._runner.run(client.info()).counters for client in self._clients]
        return sum(c.cached_prompt_tokens for c in counters), sum(c.prompt_tokens for c in counters)

    def generated_tokens(self) -> list[int]:
        """So far, by replica."""
        infos = [self._runner.run(client.info()) for client in self._clients]
        return [replica.counters.generated_tokens for info in infos for replica in info.replicas]

    def close(self) -> None:
        for client in self._clients:
            self._runner.run(client.close())


@contextlib.contextmanager
def suspended(roots: Iterable[psutil.Process]) -> Iterator[None]:
    """Ray's processes are never quite idle, and must not slow another server's turn."""
    with contextlib.ExitStack() as resuming:
        for process in [p for root in roots for p in (root, *root.children(recursive=True))]:
            process.suspend()
            resuming.callback(process.resume)
        yield


def in_turns(items: Iterable[T], round_number: int) -> list[T]:
    """Every other round runs backwards, so that a drift in speed favours nobody."""
    return list(items)[:: -1 if round_number % 2 else 1]


@contextlib.contextmanager
def cpu_seconds(groups: Mapping[str, Sequence[psutil.Process]]) -> Iterator[dict[str, float]]:
    """Afterwards, the dictionary holds what each group of processes has used in the block."""

    def read() -> dict[str, float]:
        return {name: sum(map(_cpu_clock, group)) for name, group in groups.items()}

    used: dict[str, float] = {}
    before = read()
    yield used
    used.update({name: seconds - before[name] for name, seconds in read().items()})


def _cpu_clock(process: psutil.Process) -> float:
    """psutil counts in ticks of 10 ms, which is about all that an update costs a router."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


class Table:
    """Each cell gets one value in each round."""

    def __init__(self, corner: str = "") -> None:
        self._corner = corner
        self._rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, row: str, values: Mapping[str, float]) -> None:
        for column, value in values.items():
            self._rows[row][column].append(value)
        print(f"{row}: {', '.join(f'{c} {v:.4g}' for c, v in values.items())}", flush=True)

    def __str__(self) -> str:
        columns = list(dict.fromkeys(column for row in self._rows.values() for column in row))
        lines = [[self._corner, *columns], ["---"] * (1 + len(columns))]
        for name, row in self._rows.items():
            lines.append([name, *(spread(row[c]) if c in row else "" for c in columns)])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
