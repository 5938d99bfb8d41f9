"""The kernels as Triton builds them for an A100 and an H100, in the shapes of real models."""

import pytest
import torch

from rollout_grpc.ops.cuda import fused_kernels
from rollout_grpc.ops.cuda.recurrence import TritonRecurrence
from rollout_grpc.ops.kv_cache import LayerShape
from rollout_grpc.ops.parts import RmsNorm
from rollout_grpc.ops.recurrence import ScanInputs
from tests.cuda.builds import building_for, launch_attention

# What a program may have on the smallest cards since the A100, which itself has 163 KiB.
SHARED_BYTES = 99 << 10
SINKS = torch.empty(64, dtype=torch.bfloat16)
LAYERS = {
    "qwen3-0.6b": (torch.bfloat16, 16, LayerShape(8, 128, 128), {}),
    "qwen3-8b": (torch.bfloat16, 32, LayerShape(8, 128, 128), {}),
    "gpt-oss": (torch.bfloat16, 64, LayerShape(8, 64, 64), {"window": 128, "sinks": SINKS}),
    "gemma2": (torch.float16, 8, LayerShape(4, 256, 256), {"window": 4096, "softcap": 50.0}),
    "smollm2": (torch.float32, 9, LayerShape(3, 64, 64), {}),
}
pytestmark = pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)


def assert_fit(builds):
    assert [b.name for b in builds if b.spilled_bytes or b.shared_bytes > SHARED_BYTES] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_fits_and_fetches_its_tiles_ahead(layer, capability):
    dtype, heads, shape, options = LAYERS[layer]
    with building_for(capability) as builds:
        launch_attention(capability, dtype, heads, shape, **options)
    assert [build.name for build in builds] == ["write_cache", "decode", "merge", "prefill"]
    assert_fit(builds)
    for build in builds[1::2]:
        # Only a load whose 16-byte alignment the compiler can prove takes this form.
        assert "cp.async.cg" in build.ptx
        assert ("mma." in build.ptx or "wgmma" in build.ptx) == (dtype != torch.float32)


def test_the_fused_kernels_fit_and_load_whole_vectors(capability):
    stacked = torch.empty(1, 5, 24576, dtype=torch.bfloat16)
    query, key = stacked[..., :5120].unflatten(2, (40, 128)).split([32, 8], 2)
    angles, norm = stacked[..., :128], RmsNorm(1e-6, 0.0, True)
    with building_for(capability) as builds:
        fused_kernels.rms_norm(stacked[..., :5120], stacked[0, 0, :5120], norm)
        fused_kernels.rms_norm(query, stacked[0, 0, :128], norm)
        fused_kernels.rotate(query.transpose(1, 2), key.transpose(1, 2), angles, angles)
        fused_kernels.gated(*stacked.chunk(2, -1), "silu")
    assert_fit(builds)
    assert ["ld.global.v4" in build.ptx for build in builds] == [True] * 4


def test_the_recurrent_kernels_fit_and_load_whole_vectors(capability):
    """In the shapes of Qwen3.5-9B, and of Granite 4's Mamba-2 layers."""
    recurrence, x = TritonRecurrence(), torch.empty(2, 8192, dtype=torch.bfloat16)
    recurrence.prepare_spans(torch.zeros((4, 2), dtype=torch.int64))
    with building_for(capability) as builds:
        recurrence.convolve(x, x.new_empty(8192, 4), x[0])
        for key_heads, heads, size, delta in ((16, 32, 128, True), (1, 48, 64, False)):
            key, gate = torch.empty(2, key_heads, 128), torch.empty(2, heads)
            value = torch.empty(2, heads, size)
            recurrence.scan(ScanInputs(key, key, value, gate, gate if delta else None))
    assert_fit(builds)
    assert ["ld.global.v4" in build.ptx for build in builds] == [True] * 3
