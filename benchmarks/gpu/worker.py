"""Takes one measurement, in a process whose end gives the GPU's memory back."""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from benchmarks.gpu.job import Job
from benchmarks.gpu.report import Record


def main(target: str, fields: str, figures: str) -> None:
    module, name = target.split(".")
    job = Job(**json.loads(fields))
    measure = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), name)
    measure(job, Record(Path(figures), job.shape))


if __name__ == "__main__":
    # Some peers leave threads that never end.
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
