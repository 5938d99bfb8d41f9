"""Measures replicas against plain servers, the router's limit, and an update's fan-out."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.scaling import fan_out, recovery, replicas, router, shards
from benchmarks.workloads import WORKLOADS

_PARTS = ("replicas", "router", "fan-out", "recovery", "shards")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    sampled = [name for name in WORKLOADS if name not in ("score", "single", "group-large")]
    add("--workloads", nargs="+", choices=sampled, default=replicas.DEFAULT_WORKLOADS)
    add("--rounds", type=int, default=3)
    add("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # It must resume what it has suspended.
    with tempfile.TemporaryDirectory() as folder:
        model, rounds = models.SMALL, arguments.rounds
        if arguments.random_weights:
            model = models.with_random_weights(model, Path(folder))
        parts = {
            "replicas": lambda: replicas.measure(model, arguments.workloads, rounds),
            "router": lambda: router.measure(model, rounds),
            "fan-out": lambda: fan_out.measure(model, rounds),
            "recovery": lambda: recovery.measure(model, rounds),
            "shards": lambda: shards.measure(Path(folder), rounds),
        }
        for name in arguments.parts:
            print(f"\n{parts[name]()}\n", flush=True)


if __name__ == "__main__":
    main()
