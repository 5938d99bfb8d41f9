"""These tests run on a GPU if there is one, and else on a simulated one."""

from contextlib import nullcontext

import pytest
import torch

pytest.importorskip("triton")

from rollout_grpc.ops.cuda import attention, fused_kernels
from tests.support.simulated_gpu import simulated_gpu


@pytest.fixture(scope="module")
def gpu():
    """The simulated GPU, or None for a real one."""
    with nullcontext() if torch.cuda.is_available() else simulated_gpu() as gpu:
        yield gpu


@pytest.fixture
def simulated(gpu):
    """For a test of what only the simulation counts."""
    if gpu is None:
        pytest.skip("A real GPU does not count its operators.")
    gpu.counts.clear()
    return gpu


@pytest.fixture(scope="module")
def short_splits(gpu):
    """So that the interpreter crosses splits in few tokens, and runs few programs."""
    with pytest.MonkeyPatch.context() as patch:
        if gpu:
            patch.setattr(attention, "SPLIT", 32)
            patch.setattr(attention, "_DECODE_PROGRAMS", 3)
            tiles = attention.Tiling(queries=64, keys=32, warps=4)
            patch.setattr(attention.TritonAttention, "tiling", lambda *_, **__: tiles)
            patch.setattr(fused_kernels, "_BLOCK_ELEMENTS", 8192)
        yield attention.SPLIT
