"""Measures speculation on real prompts, in turns with a server that has it turned off."""

import argparse
import contextlib
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import models
from benchmarks.contenders.base import Setup
from benchmarks.contenders.rollout import start_server
from benchmarks.report import processor, spread, table
from benchmarks.speculation.workloads import ROUNDS, WORKLOADS
from rollout_client import RolloutClient


class Run(NamedTuple):
    seconds: float
    samples: list[tuple[int, ...]]
    drafted: int
    accepted: int


def _run(client: RolloutClient, workload: str, number: int) -> Run:
    before, began = client.info().counters, time.perf_counter()
    samples = [tuple(sample.token_ids) for sample in WORKLOADS[workload](client, number)]
    seconds, after = time.perf_counter() - began, client.info().counters
    drafted = after.drafted_tokens - before.drafted_tokens
    return Run(seconds, samples, drafted, after.accepted_tokens - before.accepted_tokens)


def _row(on: list[Run], off: list[Run]) -> list[str]:
    pairs = list(zip(on, off, strict=True))
    same = [a == b for x, y in pairs for a, b in zip(x.samples, y.samples, strict=True)]
    lengths = [len(sample) for run in on for sample in run.samples]
    drafted, accepted = sum(run.drafted for run in on), sum(run.accepted for run in on)
    return [
        spread([y.seconds / x.seconds for x, y in pairs]),
        f"{min(lengths)} to {max(lengths)}",
        f"{drafted / sum(lengths):.2f}",
        f"{accepted / sum(lengths):.2f}",
        f"{sum(same)} of {len(same)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, choices=range(1, ROUNDS + 1), default=3)
    parser.add_argument("--model", choices=(models.SMALL, models.LARGE), default=models.LARGE)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    runs: dict[tuple[str, str], list[Run]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = models.prepared(arguments.model, Path(folder), random_weights=False, frozen=False)
        setup, clients = Setup(model, arguments.device, arguments.threads), {}
        for mode in ("on", "off"):
            server, address = start_server(setup, f"--speculation={mode}")
            stack.callback(server.communicate)
            clients[mode] = stack.enter_context(RolloutClient(address, timeout=1800))
            clients[mode].generate("Once upon a time", max_tokens=8)
        for number in range(arguments.rounds):
            for workload in arguments.workloads:
                for mode in list(clients)[:: -1 if number % 2 else 1]:
                    runs[workload, mode].append(run := _run(clients[mode], workload, number))
                    print(f"Round {number + 1}, {workload}, {mode}: {run.seconds:.1f} s")
    header = ["Workload", "Speed, on over off", "Tokens in a sample", "Drafted for each token"]
    header += ["Accepted for each token", "Same tokens"]
    rows = ([name, *_row(runs[name, "on"], runs[name, "off"])] for name in arguments.workloads)
    print(f"\n{arguments.model} on {processor()}, {arguments.threads} threads:\n")
    print(table(header, rows))


if __name__ == "__main__":
    main()
