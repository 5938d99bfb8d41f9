"""What each of two FSDP2 ranks sends in an update, and the memory that this takes it. On Linux.

python -m benchmarks.senders [--model ID_OR_FOLDER]
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

from benchmarks.weights import MODEL, peak_bytes
from rollout_client import RolloutClient
from rollout_client.weights.batches import BatchWriter
from rollout_grpc.weights.memory import trim_heap
from tests.senders.on_ranks import under_fsdp2
from tests.support import forking
from tests.support.ranks import running_ranks
from tests.support.servers import running_server

_ROUTES = {
    "Shared memory": (True, ()),
    "TCP": (False, ()),
    "A relay of 2 replicas": (False, ("--replicas=2", "--portable")),
}


class Sent(NamedTuple):
    """By one rank. `extra_bytes` is its peak memory, less what it held before the call."""

    share: float
    gathered: int
    extra_bytes: int


def push(model: str, address: str, shared_memory: bool) -> Sent:
    """A rank's first push, so that no buffer is left from an earlier one. Every value changes."""
    sharded = under_fsdp2(_changed(model))
    sizes: list[int] = []
    gathers: list[None] = []
    write = _noting(BatchWriter.write, lambda _, data: sizes.append(len(data)))
    redistribute = _noting(DTensor.redistribute, lambda *_: gathers.append(None))
    dist.barrier()
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = psutil.Process().memory_info().rss
    with (
        patch.object(BatchWriter, "write", write),
        patch.object(DTensor, "redistribute", redistribute),
        RolloutClient(address) as client,
    ):
        client.push_weights(
            sharded, group=dist.group.WORLD, shared_memory=shared_memory, delta=False
        )
    return Sent(
        share=sum(sizes) / sum(tensor.numel() * tensor.itemsize for tensor in sharded.parameters()),
        gathered=len(gathers),
        extra_bytes=peak_bytes(os.getpid()) - before,
    )


def measure(model: str) -> str:
    lines = [
        "| Route | Rank | Its share of the bytes | Tensors gathered | Memory beyond its shard |"
    ]
    lines.append("|---|---|---|---|---|")
    for route, (shared_memory, flags) in _ROUTES.items():
        with (
            running_server(model, *flags) as server,
            RolloutClient(server.address) as client,
            running_ranks() as ranks,
        ):
            results = ranks.run(push, model, server.address, shared_memory)
            client.verify_weights(_changed(model))
        lines += [
            f"| {route} | {rank} | {sent.share:.1%} | {sent.gathered} | "
            f"{sent.extra_bytes / 1e6:.0f} MB |"
            for rank, sent in enumerate(results)
        ]
    return "\n".join(lines)


def _changed(model: str) -> torch.nn.Module:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for tensor in loaded.parameters():
        tensor.data.add_(1e-3)
    return loaded


def _noting(function: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    """A mock would keep the arguments alive."""

    def noted(*arguments: Any, **options: Any) -> Any:
        note(*arguments)
        return function(*arguments, **options)

    return noted


if __name__ == "__main__":
    from benchmarks import senders  # The ranks find `push` by its module's name.

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    forking.prepare()
    print(senders.measure(options.model))
