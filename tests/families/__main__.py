"""Checks a tiny model of every causal family in transformers against its own forward pass."""

import argparse
import collections
import fnmatch
import json
import logging
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

import transformers

from rollout_grpc.core.errors import StartupError
from tests.families.checks import (
    check_batches,
    check_sixteen_bits,
    check_updates,
    tuned_parts,
    way_of,
)
from tests.families.colours import check_colours
from tests.families.shrinking import build, family_names, what_shrinking_hides

SERVED, REFUSED, UNBUILT, FAILED = ("flat", "native"), "refused", "not built", "FAILED"
_SECONDS, _BYTES = 180, 8 << 30
_LEAST_SERVED = 0.9
# Like the variants, which also have a plus, it is not counted among the families.
_REAL = "smolvlm+trained"


def examine(name, folder):
    """The outcome and its reason."""
    if name == _REAL:
        return "right", check_colours()
    try:
        old, new = build(name, seed=0), build(name, seed=1)
        old.save_pretrained(folder)
    except Exception as error:
        return UNBUILT, _describe(error)
    if hidden := what_shrinking_hides(old):
        return FAILED, f"The tiny model would not show faults in {', '.join(hidden)}."
    try:
        parts = check_batches(old, folder)
    except StartupError as error:
        return REFUSED, str(error).replace(folder, name)
    check_updates(old, folder, new)
    note = f"tuned: {', '.join(tuned_parts(parts)) or 'products'}"
    if parts.runner == "native":
        note += f"; {parts.runner_reason}; {way_of(parts)[8:]}"
    try:
        check_sixteen_bits(folder, parts)
    except StartupError as error:
        note += f" (Refused in bfloat16. {error})"
    return parts.runner, note


def isolated(name):
    """Runs `examine` in a child, so that a family cannot crash, stall or change the others."""
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(
            target=_child, args=(theirs, name, folder)
        )
        child.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(_SECONDS) else (FAILED, f"Not done in {_SECONDS} s.")
        except EOFError:
            return FAILED, "Its process died."
        finally:
            child.kill()
            child.join()


def _child(pipe, *arguments):
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    try:
        pipe.send(examine(*arguments))
    except Exception as error:
        pipe.send((FAILED, _describe(error)))


def _describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:240]
    return f"{type(error).__name__}: {text} ({Path(frame.filename).name}:{frame.lineno})"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.families", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="families, such as llama or 'qwen*'")
    parser.add_argument("--record", type=Path, help="keep the outcomes in this JSON file")
    parser.add_argument("--failed", action="store_true", help="skip what the record has as served")
    parser.add_argument("--resume", action="store_true", help="skip whatever the record has")
    parser.add_argument("--seconds", type=float, default=1e9, help="start no family after so long")
    options = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    logging.disable()

    record, names = options.record, [*family_names(), _REAL]
    outcomes = json.loads(record.read_text()) if record and record.exists() else {}
    patterns = options.patterns or ["*"]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(names, pattern)]:
        parser.error(f"No family is called {unknown[0]}.")
    end = time.monotonic() + options.seconds
    for name in (n for n in names if any(fnmatch.fnmatch(n, pattern) for pattern in patterns)):
        kind = outcomes.get(name, [None])[0]
        done = (options.resume and kind) or (options.failed and kind in SERVED)
        if done or time.monotonic() > end:
            continue
        outcomes[name] = isolated(name)
        print("{:28}{:10}{}".format(name, *outcomes[name]), flush=True)
        if record:
            record.write_text(json.dumps(outcomes, indent=1))

    tuned = collections.defaultdict(list)
    for name, (kind, note) in outcomes.items():
        if kind in SERVED and "+" not in name:
            for part in re.match("tuned: ([^;(]*)", note)[1].strip().split(", "):
                tuned[part].append(name)
    for part, families in sorted(tuned.items()):
        print(f"{len(families)} with tuned {part}: {' '.join(families)}")
    counts = collections.Counter(kind for name, (kind, _) in outcomes.items() if "+" not in name)
    built, served = counts.total() - counts[UNBUILT], sum(counts[kind] for kind in SERVED)
    print(
        f"transformers {transformers.__version__}: {served} served of {built} built; {dict(counts)}"
    )
    failed = any(kind == FAILED for kind, _ in outcomes.values())
    return int(failed or (not options.patterns and served < _LEAST_SERVED * built))


if __name__ == "__main__":
    sys.exit(main())
