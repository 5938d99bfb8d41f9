"""The recurrent kernels against the portable operators, and a hybrid model on the whole path."""

from dataclasses import replace

import pytest
import torch

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cuda import graphs
from rollout_grpc.ops.cuda.recurrence import TritonRecurrence
from rollout_grpc.ops.recurrence import Recurrence, ScanInputs
from rollout_grpc.scheduling.plan import EMPTY_STATE, Span
from tests.cuda.test_engine import started
from tests.cuda.test_kernels import CPU, GPU, assert_close, each_dtype
from tests.cuda.test_selection import left_out, plant
from tests.engine.test_adapters import follows, load
from tests.engine.test_images import RED, Served
from tests.support.models import tiny_model
from tests.support.weights import lora_model

pytestmark = pytest.mark.usefixtures("short_splits")
# By step and span: its tokens, and the states that it goes from and to. Two go on from one state.
STEPS = [[(9, EMPTY_STATE, 3), (1, EMPTY_STATE, 1)], [(2, 3, 2), (1, 1, 1), (1, 3, 4)]]
STEPS += [[(1, 4, 4), (1, 2, 2), (4, 1, 1)]]


def assert_equals_portable(call, dtype=torch.float32):
    """`call` is given the operator, the step's rows, and a function for random inputs."""
    results = []
    for recurrence, device in ((TritonRecurrence(), GPU), (Recurrence(), CPU)):
        torch.manual_seed(0)
        recurrence.allocate(5)
        outputs = []
        for step in STEPS:
            spans = [replace(Span.of([0] * n, range(n)), states=states) for n, *states in step]
            recurrence.prepare(batch := FlatBatch(spans, device))
            random = lambda *size: torch.rand(size).to(device, dtype)  # noqa: B023, E731
            outputs.append(call(recurrence, batch.rows, random).cpu())
        results.append((torch.cat(outputs), recurrence._pools[0].cpu()))
    (got, states), (expected, right_states) = results
    assert_close(got, expected, dtype)
    assert_close(states[1:5].flatten(1), right_states[1:5].flatten(1), dtype)
    assert not states[EMPTY_STATE].any()


@each_dtype
@pytest.mark.parametrize(("channels", "taps", "biased"), [(300, 4, True), (7, 3, False)])
def test_the_convolution_reads_a_view_and_moves_its_state_up(channels, taps, biased, dtype):
    def call(recurrence, rows, random):
        x, bias = random(rows, channels + 5)[:, 2:-3], random(channels) if biased else None
        return recurrence.convolve(x, random(channels, taps), bias)

    assert_equals_portable(call, dtype)


@pytest.mark.parametrize("delta", [False, True], ids=["Mamba-2", "gated delta rule"])
@pytest.mark.parametrize("sizes", [(2, 4, 5, 3), (1, 1, 128, 40)], ids=str)
def test_the_scan_has_grouped_heads_of_any_size(sizes, delta):
    key_heads, heads, key_size, value_size = sizes

    def call(recurrence, rows, random):
        query, key = random(2, rows, key_heads, key_size) * key_size**-0.5
        value, (decay, beta) = random(rows, heads, value_size), random(2, rows, heads)
        return recurrence.scan(ScanInputs(query, key, value, decay, beta if delta else None))

    assert_equals_portable(call)


@pytest.fixture(scope="module")
def served(short_splits, tmp_path_factory):
    options = {"device": "cuda", "overlap": True, "max_sequences": 4}
    return Served("qwen3_5", tmp_path_factory.mktemp("qwen3_5"), **options)


def test_padded_graphs_hold_states_adapters_and_the_positions_after_an_image(served, monkeypatch):
    engine, text, replayed = served.engine, f"A {served.placeholder}.", []
    assert "CUDA graphs, adapters in graphs; Triton recurrence" in engine.parts.description
    plant(monkeypatch, graphs.DecodeGraphs, "run", lambda run, *a: noted(replayed, run(*a)))
    tuned = lora_model(served.model, 1, target_modules=["in_proj_qkv", "q_proj"])
    load(engine, "tuned", tuned)
    pictured = served.start(text, [RED], max_tokens=5)
    plain, adapted = (engine.start([5, 6], max_tokens=5, adapter=name) for name in ("", "tuned"))
    served.check(pictured, text, [RED])
    assert follows(plain, served.model)
    assert follows(adapted, tuned)
    assert replayed.count(3) >= 3


def noted(rows, logits):
    rows.append(None if logits is None else len(logits))
    return logits


def test_a_capture_that_fails_moves_no_state_twice(served, monkeypatch, caplog):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    engine = served.engine
    monkeypatch.setattr(torch.cuda, "graph", refuse)
    engine.engine.sleep(SleepLevel.CACHE)
    engine.step()
    assert {len(pool) for pool in engine.engine._runner._operators.recurrence._pools} == {1}
    engine.engine.wake()
    assert follows(engine.generate([8, 9], max_tokens=3), served.model)
    assert caplog.messages == ["Decode steps go on without CUDA graphs: CUDA out of memory."]


def test_a_kernel_that_loses_its_state_is_left_for_the_native_runner(monkeypatch, caplog, tmp_path):
    def forgetful(right, self, pool, *rest):
        return right(self, pool.zero_(), *rest)

    plant(monkeypatch, TritonRecurrence, "_convolve", forgetful)
    model = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    engine = started(model, tmp_path)
    assert left_out(caplog)["Triton recurrence"].startswith("the output of a convolution is off")
    assert engine.parts.runner == "native"
    assert follows(engine.generate([1, 2, 3], max_tokens=3), model)
