"""Measures sampling and updates on one GPU, in the shapes of Qwen3-0.6B and Qwen3-8B."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu.job import SHAPES, Job
from benchmarks.gpu.report import table

# With little time, a slow peer must leave some to the others.
_PEER_SHARE = 0.4


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cpu is a rehearsal, at a tiny size")
    add("--shapes", nargs="+", choices=SHAPES)
    add("--seconds", type=float, default=3600, help="leave out what has not ended by then")
    installed = sys.executable if importlib.util.find_spec("vllm") else None
    add("--vllm-python", default=os.environ.get("VLLM_PYTHON", installed), help="its Python")
    add("--output", type=Path, default=Path("out/gpu"), help="a folder for the results")
    return parser.parse_args()


def _jobs(arguments: argparse.Namespace, folder: str) -> list[Job]:
    if arguments.device == "cpu":
        shapes = arguments.shapes or ["tiny"]
        return [Job(s, f"{folder}/{s}", "cpu", [64, 256], 2, 4, 32) for s in shapes]
    shapes = arguments.shapes or ["0.6B", "8B"]
    return [Job(s, f"{folder}/{s}", arguments.device, [1024, 8192]) for s in shapes]


def _order(jobs: list[Job], peers: list[str]) -> list[tuple[str, Job]]:
    """The most useful first."""
    first, *others = jobs
    return [
        *((f"ours.{name}", first) for name in ("prepare", "serve", "step")),
        *((f"ours.{name}", job) for job in others for name in ("prepare", "serve")),
        *((f"peers.{name}", job) for job in jobs for name in peers),
        *(("ours.step", job) for job in others),
    ]


def main() -> None:
    arguments = _arguments()
    deadline = time.monotonic() + arguments.seconds
    output: Path = arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    figures = output / "figures.jsonl"
    figures.write_text("")
    peers = ["vllm"] * bool(arguments.vllm_python) + ["generate", "batching"]
    notes = [] if arguments.vllm_python else ["vLLM is left out: --vllm-python names none."]
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for target, job in _order(_jobs(arguments, folder), peers):
            title, is_peer = f"{target} on {job.shape}", target.startswith("peers")
            seconds = (deadline - time.monotonic()) * (_PEER_SHARE if is_peer else 1)
            print(f"\n{title}", flush=True)
            python = arguments.vllm_python if target == "peers.vllm" else sys.executable
            command = [python, "-u", "-m", "benchmarks.gpu.worker", target, json.dumps(asdict(job))]
            try:
                subprocess.run(
                    [*command, figures], check=True, timeout=seconds, cwd=Path(__file__).parents[2]
                )
            except subprocess.TimeoutExpired:
                notes.append(f"{title} ran out of time. Raise --seconds.")
            except subprocess.CalledProcessError:
                notes.append(f"{title} failed. Its error is above.")
                failed |= not is_peer
            (output / "report.md").write_text("\n\n".join([table(figures), *notes]) + "\n")
    print(f"\n{(output / 'report.md').read_text()}\nThis is also in {output}.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
