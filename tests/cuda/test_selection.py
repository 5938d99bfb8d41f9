"""A tuned part that is a little wrong, or that raises, is left out at start-up."""

import sys

import pytest
import torch

from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.weights import DType
from rollout_grpc.ops.cuda import attention, fused_kernels, graphs, lora, modules
from rollout_grpc.runners.selection import cuda
from tests.cuda.test_engine import ONE_LAYER, started
from tests.engine.test_adapters import follows
from tests.support.models import tiny_model, tiny_moe

pytestmark = pytest.mark.usefixtures("short_splits")


def plant(monkeypatch, owner, name, spoil):
    """`spoil` is called with the right function, and its arguments."""
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: spoil(right, *args, **kwargs))


def left_out(caplog):
    warnings = [m.removeprefix("Leaving out ") for m in caplog.messages if "Leaving out" in m]
    return dict(warning.split(": ", 1) for warning in warnings)


def test_wrong_parts_are_left_out_even_in_bfloat16(monkeypatch, caplog, tmp_path):
    def last_row_unscaled(right, x, *rest):
        out = right(x, *rest)
        out[0, 64:] *= 1.04
        return out

    def unbuildable(*_):
        raise OSError("ptxas was not found")

    def without_the_last_shared_key(right, self, query, keys, values, options):
        values = values.clone()
        values[self._table[0, attention.SPLIT - 1 : attention.SPLIT].long()] = 0
        return right(self, query, keys, values, options)

    plant(monkeypatch, fused_kernels, "rms_norm", last_row_unscaled)
    plant(monkeypatch, fused_kernels, "gated", unbuildable)
    plant(monkeypatch, fused_kernels, "rotate", lambda right, q, k, c, s: right(q, k, c, 0.9 * s))
    plant(monkeypatch, attention.TritonAttention, "_decode", without_the_last_shared_key)
    engine = started(tiny_model(**ONE_LAYER), tmp_path, dtype=DType.BFLOAT16)
    assert "; float32 logits, stacked projections (this" in engine.parts.description
    reasons = left_out(caplog)
    assert reasons.pop("fused activations") == "OSError: ptxas was not found"
    assert reasons.pop("CUDA graphs") == "they need Triton attention"
    assert reasons["fused norms"].startswith("the output of model.layers.0.input_layernorm is off")
    assert list(reasons) == ["fused norms", "fused rotary", "Triton attention"]
    assert all("rounding explains 0.016" in reason for reason in reasons.values())


def test_a_wrong_stack_and_a_graph_with_stale_inputs_are_left_out(monkeypatch, caplog, tmp_path):
    plant(monkeypatch, modules.Stack, "forward", lambda right, *args: right(*args) * 1.001)
    plant(monkeypatch, graphs, "_Graph", lambda right, graph, inputs: right(graph, inputs.clone()))
    # The graph's own inputs must stay where they are, or a real one would read freed memory.
    kept = []
    plant(
        monkeypatch,
        graphs.DecodeGraphs,
        "_capture",
        lambda right, *args: kept.append(args) or right(*args),
    )
    model = tiny_model(**ONE_LAYER)
    engine = started(model, tmp_path)
    assert list(left_out(caplog)) == ["stacked projections", "CUDA graphs"]
    assert "fused rotary, Triton attention (this" in engine.parts.description
    assert follows(engine.generate([1, 2, 3], max_tokens=3), model)


def test_graphs_take_no_adapters_if_their_rows_are_mixed_up(monkeypatch, caplog, tmp_path):
    plant(monkeypatch, lora.AdapterBank, "applied", lambda right, bank, n: right(bank, n.flip(0)))
    engine = started(tiny_model(**ONE_LAYER), tmp_path)
    assert list(left_out(caplog)) == ["adapters in graphs"]
    assert "CUDA graphs (this" in engine.parts.description


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: tiny_moe(**ONE_LAYER), "grouped product for experts waits for the GPU"),
        (
            lambda: tiny_model(
                **ONE_LAYER, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
            ),
            "synchronizing",
        ),
    ],
    ids=["float32-experts", "dynamic-rope"],
)
def test_a_model_that_waits_for_the_gpu_runs_without_graphs(model, reason, caplog, tmp_path):
    model = model()
    engine = started(model, tmp_path)
    assert list(left_out(caplog)) == ["CUDA graphs"]
    assert reason in left_out(caplog)["CUDA graphs"]
    assert follows(engine.generate([1, 2, 3], max_tokens=3), model)


def test_without_triton_the_portable_operators_serve(model, monkeypatch, caplog, tmp_path):
    monkeypatch.setitem(sys.modules, cuda.__name__, None)
    engine = started(model, tmp_path)
    assert list(left_out(caplog)) == ["the tuned operators for CUDA"]
    assert "portable torch operators (this path" in engine.parts.description
    assert follows(engine.generate([1, 2, 3], max_tokens=3), model)


def test_a_check_that_loses_the_gpu_ends_the_start(model, monkeypatch, tmp_path):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(fused_kernels, "rms_norm", fault)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    with pytest.raises(StartupError, match=r"fused norms .* illegal memory .* --portable"):
        started(model, tmp_path)
