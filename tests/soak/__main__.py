"""python -m tests.soak [--seconds N] ...: mixed load with dying senders, on Linux."""

import argparse
import collections
import dataclasses
import os
import sys

# Before torch is imported: OpenMP threads that spin on shared cores slow everything down.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests.soak.run import Load, soak
from tests.support import forking

parser = argparse.ArgumentParser(description=__doc__)
for field in dataclasses.fields(Load):
    parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
load = Load(**vars(parser.parse_args()))
forking.prepare()
figures, faults = soak(load)
for name, value in figures.items():
    print(f"{name:<36}{value:>10}")
for fault, count in collections.Counter(faults).most_common(20):
    print(f"FAULT, {count} times: {fault}")
sys.exit(bool(faults))
