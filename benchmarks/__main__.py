"""Measures sampling against its peers, and weight updates against a gloo broadcast."""

import argparse
import functools
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import models, report, weights
from benchmarks.contenders.base import Setup
from benchmarks.lineup import OURS, OUTSIDERS, Entry, lineup
from benchmarks.race import Results, race
from benchmarks.workloads import WORKLOADS

MAX_LOGPROB_ERROR = 1e-3
_PARTS = (*WORKLOADS, "weights")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=_PARTS, default=_PARTS)
    add("--against", nargs="+", choices=sorted({*lineup("cpu", {}), *OUTSIDERS} - {OURS}))
    add("--shape", choices=models.SHAPES, help="of a model to serve in place of SmolLM2-135M")
    add("--rounds", type=int, default=3)
    add("--device", default="cpu")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--random-weights", action="store_true", help="download nothing")
    for name in OUTSIDERS:
        default = os.environ.get(f"{name.upper().replace('-', '_')}_PYTHON")
        add(f"--{name}-python", dest=name, default=default, help="its environment's Python")
    add("--output", type=Path, default=Path("out/benchmark"), help="a folder for the results")
    add("--no-chart", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.against or ():
        if name in OUTSIDERS and not getattr(arguments, name):
            parser.error(f"--against {name} needs --{name}-python")
    return arguments


def main() -> None:
    arguments = _arguments()
    pythons = {name: python for name in OUTSIDERS if (python := getattr(arguments, name))}
    entries = lineup(arguments.device, pythons)
    against = arguments.against or [name for name, entry in entries.items() if not entry.shape]
    entries = {name: entry for name, entry in entries.items() if name in (OURS, *against)}
    if arguments.random_weights and entries.pop("schema", None):
        print("The schema is left out: with --random-weights there is no tokenizer.")
    for name in [] if arguments.against else OUTSIDERS.keys() - pythons.keys():
        print(f"{OUTSIDERS[name][0]} is left out: --{name}-python names no environment.")
    output: Path = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    results: Results = {}
    texts = []
    with tempfile.TemporaryDirectory() as folder:

        @functools.cache
        def checkpoint(name: str, frozen: bool) -> str:
            home = Path(folder, "frozen" if frozen else "trained")
            return models.prepared(
                name, home, random_weights=arguments.random_weights, frozen=frozen
            )

        def setup_of(name: str, entry: Entry) -> Setup:
            model = checkpoint(entry.shape or name, entry.frozen)
            return Setup(model, arguments.device, arguments.threads)

        for name in (arguments.shape or models.SMALL, models.LARGE):
            parts = [
                w for w in arguments.workloads if w.endswith("large") == (name == models.LARGE)
            ]
            if not parts:
                continue
            if "weights" in parts:
                parts.remove("weights")
                texts.append(weights.report(weights.measure(checkpoint(name, False))))
            if parts:
                results |= race(functools.partial(setup_of, name), entries, parts, arguments.rounds)

    if results:
        (output / "results.json").write_text(json.dumps(results, default=asdict))
        texts.insert(0, report.tables(results, entries))
    text = "\n\n".join([f"On {report.processor()}, {arguments.threads} threads.", *texts])
    (output / "report.md").write_text(text + "\n")
    print(f"\n{text}\n\nThis is also in {output}.")
    if not arguments.no_chart:
        served = arguments.shape or "SmolLM2"
        title = f"{served} in float32 on {arguments.device}, {arguments.threads} threads"
        report.chart(results, entries, title, output / "speed.png")
    if results and not report.largest_error(results, entries) <= MAX_LOGPROB_ERROR:
        sys.exit(f"A logprob differs from the plain forward pass by over {MAX_LOGPROB_ERROR}.")


if __name__ == "__main__":
    main()
