"""Builds kernels for a card that is not there, just as a launch with the same arguments would."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from rollout_grpc.ops.attention import AttentionOptions
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cuda.attention import TritonAttention
from rollout_grpc.ops.kv_cache import KVCache
from rollout_grpc.scheduling.plan import Span


class Build(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


@contextmanager
def building_for(capability):
    """Within the block a launch only builds its kernel, and adds it to the list."""
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    builds, launch = [], jit.JITFunction.run

    def build(kernel, *args, **kwargs):
        builds.append(_described(launch(kernel, *args, **kwargs | {"warmup": True})))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=card)),
        mock.patch.object(jit.JITFunction, "run", build),
    ):
        yield builds


def launch_attention(capability, dtype, heads, shape, **options):
    """For a step that prefills and decodes."""
    cpu = torch.device("cpu")
    batch = FlatBatch([Span.of([0, 0], [0, 1]), Span.of([0], [2], row=1)], cpu)
    sizes = [(heads, shape.key_size), *((shape.kv_heads, size) for size in shape[1:])]
    attention = TritonAttention(divmod(capability, 10))
    attention.prepare(batch, KVCache([shape], 3, dtype, cpu))
    states = (torch.empty(batch.rows, *size, dtype=dtype) for size in sizes)
    attention(*states, AttentionOptions(0.1, **options))


def _described(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    spilled = int(usage["STACK"]) + int(usage["LOCAL"])
    return Build(kernel.name, int(usage["REG"]), spilled, kernel.metadata.shared, kernel.asm["ptx"])
