"""The real engine on the tuned CUDA path, against the model's own forward pass on the CPU."""

import gc
import weakref

import pytest
import torch

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.weights import DType, InFlight
from rollout_grpc.ops.cuda import graphs
from tests.engine.test_adapters import follows, load
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model, tiny_moe
from tests.support.speculation import always_draft
from tests.support.weights import lora_model

pytestmark = pytest.mark.usefixtures("short_splits")
PROMPT = list(range(10, 80))
FUSED = "fused norms, fused activations, fused rotary"
# A window in the second layer, and biases in the stacked projections.
QWEN3 = {
    "use_sliding_window": True,
    "sliding_window": 20,
    "max_window_layers": 1,
    "attention_bias": True,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def started(model, folder, **options):
    options = {"device": "cuda", "overlap": True, "max_sequences": 8} | options
    return SteppedEngine(save_checkpoint(model, folder), **options)


@pytest.fixture(scope="module")
def policy():
    return tiny_model("qwen3", **QWEN3)


@pytest.fixture(scope="module")
def engine(policy, short_splits, tmp_path_factory):
    """A test that gives it other weights gives it `policy` back."""
    return started(policy, tmp_path_factory.mktemp("policy"))


@pytest.fixture
def captures(monkeypatch):
    """Each captured graph's rows."""
    sizes, capture = [], graphs.DecodeGraphs._capture

    def noted(self, inputs, *rest):
        sizes.append(inputs.shape[1])
        capture(self, inputs, *rest)

    monkeypatch.setattr(graphs.DecodeGraphs, "_capture", noted)
    return sizes


def update(engine, model):
    """As a push does it, through the store's spares."""
    store, tensors = engine.parts.store, model.state_dict()
    names = [tensor.name for tensor in store.tensors]
    for name in names:
        store.spare(name).copy_(tensors[name])
        store.filled(name)
    store.prepare_swap(names)
    committed = engine.engine.commit(lambda: store.swap(names), None, InFlight.RECOMPUTE)
    engine.step()
    committed.result(0)


def test_the_start_up_line_names_the_parts_and_claims_no_gpu(engine):
    parts = f"{FUSED}, stacked projections, Triton attention, CUDA graphs, adapters in graphs"
    assert f"{parts} (this path has not run on a GPU)" in engine.parts.description
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_groups_that_come_and_go_match_the_plain_forward_pass(engine, policy, captures):
    calls = [engine.start(PROMPT[:62], max_tokens=5 + seed, seed=seed) for seed in range(3)]
    engine.step(3)
    calls += [engine.start([7], max_tokens=3), engine.start([*PROMPT[:40], 1], max_tokens=1)]
    scored = engine.start_scoring(PROMPT[50:], start=1)
    engine.finish()
    assert all(follows(call, policy) for call in calls)
    assert [p.logprob for p in scored.positions] == pytest.approx(
        oracle_logprobs(policy, PROMPT[50:51], PROMPT[51:]), abs=1e-4
    )
    assert captures


def test_drafts_run_in_graphs_and_change_no_token(engine, policy, tmp_path, monkeypatch):
    always_draft(monkeypatch)
    drafting = started(policy, tmp_path, speculation="on")
    fields = {"max_tokens": 8, "top_k": 4, "repetition_penalty": 1.2, "seed": 0}
    first = drafting.generate(PROMPT[:28], **fields)
    # This one parts from the first, and so from its draft.
    fields |= {"logit_bias": ((first.token_ids[5], -100.0),), "return_raw_logprobs": True}
    wanted = engine.generate(PROMPT[:28], **fields)
    replayed, run = [], graphs.DecodeGraphs.run

    def noted(self, *arguments):
        if (logits := run(self, *arguments)) is not None:
            replayed.append(len(logits))
        return logits

    monkeypatch.setattr(graphs.DecodeGraphs, "run", noted)
    call = drafting.generate(PROMPT[:28], **fields)
    assert call.token_ids == wanted.token_ids
    right = oracle_logprobs(policy, call.prompt, call.token_ids)
    assert call.raw_logprobs == pytest.approx(right, abs=1e-4)
    counters = drafting.engine.counters
    assert 2 < counters.accepted_tokens < counters.drafted_tokens
    assert max(replayed) > 1
    assert drafting.scheduler.cache.used == 0


def test_a_decode_step_waits_once_and_its_operators_do_not_grow_with_its_context(engine, simulated):
    steps = []
    for length in (3, 140):
        calls = [engine.start([1, 2] * length, max_tokens=7, seed=seed) for seed in range(2)]
        engine.step(4)
        simulated.counts.clear()
        engine.step()
        steps.append({k: n for k, n in simulated.counts.items() if k != "bytes loaded"})
        engine.engine.cancel([job for call in calls for job in call.jobs])
        engine.finish()
    assert steps[0] == steps[1]
    assert (steps[0]["waits"], steps[0]["replays"]) == (1, 1)
    assert steps[0]["uploads"] <= 3
    assert steps[0]["operators"] < 50


def test_a_graph_is_replayed_on_new_inputs_and_after_an_update(engine, policy, captures):
    engine.generate([1, 2, 3], max_tokens=3)
    captures.clear()
    newer = tiny_model("qwen3", seed=1, **QWEN3)
    for model in (newer, policy):
        update(engine, model)
        assert follows(engine.generate(PROMPT[:30], max_tokens=4), model)
    assert captures == []


def test_adapters_share_graphs_that_outlast_their_updates(engine, policy, captures):
    models = {
        "": policy,
        "wide": lora_model(policy, 1, r=8),
        "narrow": lora_model(policy, 2, r=1, lora_alpha=5, target_modules=["k_proj"]),
    }

    def assert_each_follows_its_own():
        calls = {name: engine.start([3, 4, 5], adapter=name, max_tokens=4) for name in models}
        engine.finish()
        for name, call in calls.items():
            assert [other for other in models if follows(call, models[other])] == [name]

    for name in filter(None, models):
        load(engine, name, models[name])
    assert_each_follows_its_own()
    assert captures == [8, 4]
    models["wide"] = lora_model(policy, 3, r=6, target_modules=["up_proj", "q_proj"])
    load(engine, "wide", models["wide"])
    assert_each_follows_its_own()
    assert captures == [8, 4]
    models["wide"] = lora_model(policy, 4, r=16, target_modules=["o_proj"])
    load(engine, "wide", models["wide"])
    assert_each_follows_its_own()
    assert captures == [8, 4, 8, 4]


@pytest.mark.parametrize("level", [SleepLevel.CACHE, SleepLevel.WEIGHTS])
def test_a_sleep_frees_the_graphs_and_they_are_captured_again(level, engine, policy, captures):
    engine.generate([1, 2], max_tokens=2)
    runner, store = engine.engine._runner, engine.parts.store
    operators = runner._operators
    held = [runner._cache.table, *runner._cache.layers[0], operators.graphs._logits]
    held = [weakref.ref(tensor) for tensor in held]
    engine.engine.sleep(level)
    engine.step()
    gc.collect()
    assert [tensor() for tensor in held] == [None] * len(held)
    if level is SleepLevel.WEIGHTS:
        store.release_all()
        update(engine, policy)
    else:
        engine.engine.wake()
    captures.clear()
    assert follows(engine.generate([5, 6, 7], max_tokens=5), policy)
    assert captures == [8, 1]
    query, key = (store.served(f"model.layers.0.self_attn.{p}_proj.weight") for p in "qk")
    assert key.data_ptr() == query.data_ptr() + query.nbytes


def test_a_capture_that_fails_costs_no_request(engine, policy, monkeypatch, caplog):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    for owner, name in ((torch.cuda, "graph"), (graphs.DecodeGraphs, "_forward")):
        monkeypatch.setattr(owner, name, refuse)
        engine.engine.sleep(SleepLevel.CACHE)
        engine.engine.wake()
        assert follows(engine.generate([8, 9], max_tokens=3), policy)
    assert caplog.messages == ["Decode steps go on without CUDA graphs: CUDA out of memory."] * 2
    engine.engine.sleep(SleepLevel.CACHE)
    engine.engine.wake()


ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize("family", ["gemma2", "experts"])
def test_bfloat16_errs_no_more_than_the_model_itself(family, gpu, tmp_path):
    model = tiny_moe(**ONE_LAYER) if family == "experts" else tiny_model(family, **ONE_LAYER)
    engine = started(model.bfloat16(), tmp_path, dtype=DType.BFLOAT16, max_sequences=4)
    assert "float32 logits, stacked projections, Triton attention" in engine.parts.description
    has_graphs = family != "experts" or torch.cuda.get_device_capability()[0] in (9, 10)
    assert ("CUDA graphs" in engine.parts.description) == has_graphs
    calls = [engine.start(PROMPT[:35], max_tokens=6, seed=seed) for seed in range(4)]
    engine.finish()
    own, exact = (
        torch.tensor([p for c in calls for p in oracle_logprobs(oracle, c.prompt, c.token_ids)])
        for dtype in (torch.bfloat16, torch.float32)
        for oracle in [type(model).from_pretrained(tmp_path, dtype=dtype)]
    )
    served = torch.tensor([logprob for call in calls for logprob in call.logprobs])
    assert (served - exact).abs().median() < 1.5 * (own - exact).abs().median()


def test_the_native_runner_has_the_fused_modules(tmp_path):
    model = tiny_model(**ONE_LAYER)
    engine = started(model, tmp_path, runner="native")
    assert f"{FUSED}, stacked projections" in engine.parts.description
    assert follows(engine.generate(PROMPT[:5], max_tokens=3), model)
