"""Models with recurrent layers on the flat runner, which keeps their states in its prefix cache."""

import random
from functools import partial

import pytest
import torch
from transformers import DynamicCache

from rollout_grpc.core.errors import ServerError
from rollout_grpc.core.weights import InFlight
from rollout_grpc.model.conventions import cache_parameter
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cpu.build import load_kernels
from rollout_grpc.ops.cpu.recurrent import KernelRecurrence
from rollout_grpc.ops.recurrence import Recurrence, ScanInputs
from rollout_grpc.scheduling.plan import Span
from tests.engine.test_adapters import load
from tests.families.checks import check_batches
from tests.families.shrinking import VOCAB_SIZE, build
from tests.ops.test_kernels import TARGETS as INSTRUCTION_SETS
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs
from tests.support.weights import lora_model

TARGETS = ["q_proj", "in_proj", "in_proj_qkv"]
either_loop = pytest.mark.parametrize("overlap", [False, True], ids=["plain", "overlapped"])


class Family:
    def __init__(self, name, folder):
        self.old, self.new, self.folder = build(name, seed=0), build(name, seed=1), folder
        self.old.save_pretrained(folder)

    def engine(self, **options):
        engine = SteppedEngine(self.folder, **options)
        assert "C recurrence" in engine.parts.description
        return engine


@pytest.fixture(scope="module", params=["qwen3_5_text", "lfm2", "granitemoehybrid"])
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp("hybrid"))


def tokens(rng, count):
    return rng.choices(range(1, VOCAB_SIZE), k=count)


def assert_right(call, model, start=0):
    right = oracle_logprobs(model, call.prompt, call.token_ids)
    assert call.logprobs[start:] == pytest.approx(right[start:], abs=2e-4)


@either_loop
def test_each_turn_computes_only_its_new_tokens(family, overlap):
    """The overlapped loop has already run a sample's stop token when it learns of it."""
    engine, rng = family.engine(overlap=overlap), random.Random(0)
    histories = [[] for _ in range(3)]
    endings = [{"max_tokens": 6}, {"max_tokens": 1}, {"script": ((5, 6, 7, 8),)}]
    endings[2] |= {"stop_token_ids": (7,)}
    for turn in range(3):
        calls = [
            engine.start(past + tokens(rng, 20), **ending)
            for past, ending in zip(histories, endings, strict=True)
        ]
        engine.finish()
        for call, past in zip(calls, histories, strict=True):
            again = 0 if overlap and call.finish_reason == "stop" else 1
            assert call.cached_prompt_tokens == (len(past) - again if turn else 0)
            assert_right(call, family.old)
        histories = [call.prompt + call.token_ids for call in calls]


def test_a_group_reads_its_prompt_once_and_a_state_is_kept_where_prompts_part(family):
    engine, rng = family.engine(max_step_tokens=16), random.Random(1)
    stem = tokens(rng, 40)
    prompts = [stem + tokens(rng, 20) for _ in range(3)]
    group = [engine.start(prompts[0], max_tokens=3) for _ in range(4)]
    engine.finish()
    later = [engine.generate(prompt, max_tokens=3) for prompt in prompts[1:]]
    assert [call.cached_prompt_tokens for call in group + later] == [0, 59, 59, 59, 0, 40]
    for call in group + later:
        assert_right(call, family.old)


@either_loop
def test_every_logprob_is_right_through_preemptions_and_updates(family, overlap):
    """First the model is updated, and then an adapter on it. `keep` is given the same weights."""
    engine = family.engine(overlap=overlap, kv_cache_tokens=90, max_step_tokens=24, max_sequences=4)
    rng, versions, samples, scores = random.Random(2), {"": [family.old]}, [], []
    stems = [tokens(rng, 30) for _ in range(2)]

    def arrive():
        for _ in range(4):
            prompt = rng.choice(stems)[: rng.choice([3, 30])] + tokens(rng, rng.choice([1, 18]))
            name, ends = rng.choice([*versions]), tuple(tokens(rng, 5))
            if rng.random() < 0.2:
                scores.append((name, engine.start_scoring(prompt, adapter=name, start=2)))
            fields = {"max_tokens": rng.randint(1, 30), "stop_token_ids": ends, "seed": ends[0]}
            samples.append((name, engine.start(prompt, adapter=name, **fields)))
            engine.step(4)

    def update(name, commit, choices):
        for mode in InFlight:
            arrive()
            last = versions[name][-1]
            versions[name].append(last if mode is InFlight.KEEP else choices[last is choices[0]])
            commit(versions[name][-1], mode)
        engine.finish()

    update("", engine.commit, [family.old, family.new])
    tuned = [lora_model(versions[""][-1], seed, target_modules=TARGETS) for seed in (1, 2)]
    versions["tuned"] = [None, tuned[0]]
    load(engine, "tuned", tuned[0])
    update("tuned", partial(load, engine, "tuned"), tuned)
    assert engine.scheduler.preemptions
    assert engine.scheduler.cache.used == 0
    assert any(len({*call.policy_versions}) > 1 for _, call in samples)
    assert any(call.cached_prompt_tokens for _, call in samples)
    for name, call in samples:
        right = {
            v: oracle_logprobs(versions[name][v], call.prompt, call.token_ids)
            for v in {*call.policy_versions}
        }
        wanted = [right[version][at] for at, version in enumerate(call.policy_versions)]
        assert call.logprobs == pytest.approx(wanted, abs=2e-4)
    assert scores
    for name, call in scores:
        model = versions[name][call.results[-1].policy_version]
        right = oracle_logprobs(model, call.prompt[:2], call.prompt[2:])
        assert [position.logprob for position in call.positions] == pytest.approx(right, abs=2e-4)


@either_loop
def test_keep_goes_on_from_the_old_state_and_gives_none_of_it_to_the_cache(family, overlap):
    engine, prompt = family.engine(overlap=overlap), tokens(random.Random(4), 20)
    call = engine.start(prompt, max_tokens=20, seed=0)
    engine.step(5)
    engine.commit(family.new, InFlight.KEEP)
    engine.finish()
    cache, right = DynamicCache(config=family.old.config), []
    inputs = [prompt, *([token] for token in call.token_ids)]
    for given, token, version in zip(inputs, call.token_ids, call.policy_versions, strict=False):
        model = [family.old, family.new][version]
        with torch.no_grad():
            logits = model(torch.tensor([given]), **{cache_parameter(model): cache}).logits
        right.append(logits[0, -1].log_softmax(-1)[token].item())
    assert {*call.policy_versions} == {0, 1}
    assert call.logprobs == pytest.approx(right, abs=2e-4)
    later = engine.generate([*prompt, *call.token_ids, 5], max_tokens=2)
    assert later.cached_prompt_tokens == 0
    assert_right(later, family.new)


@either_loop
def test_a_step_that_fails_halfway_spoils_no_other_samples_state(family, overlap):
    engine, seen = family.engine(overlap=overlap), []

    def explode_at_the_head(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            seen[:] = inputs[0][0].tolist()
        elif getattr(module, "out_features", 0) == VOCAB_SIZE and seen[-3:] == [7, 7, 7]:
            raise torch.OutOfMemoryError("no room")

    early = [engine.start([1, 2, first], max_tokens=8, seed=0) for first in (3, 4)]
    engine.step(3)
    culprit = engine.start([9, 7, 7, 7], max_tokens=2)
    with torch.nn.modules.module.register_module_forward_pre_hook(explode_at_the_head):
        engine.finish()
    assert [type(result) for result in culprit.results] == [ServerError]
    for call in early:
        assert len(call.token_ids) == 8
        assert_right(call, family.old)


def test_an_adapter_shares_a_batch_but_no_state_with_the_base(family):
    engine, prompt = family.engine(), tokens(random.Random(3), 30)
    models = {"": family.old, "tuned": lora_model(family.old, 1, target_modules=TARGETS)}
    load(engine, "tuned", models["tuned"])
    calls = [(name, engine.start(prompt, adapter=name, max_tokens=4)) for name in [*models] * 2]
    engine.finish()
    for name, call in calls:
        assert_right(call, models[name])


def test_states_take_half_of_the_room_and_the_one_used_longest_ago_goes(family, monkeypatch):
    """Each call saves two: one before its prompt's last token, and one at its end."""
    state = family.engine().engine._runner.capabilities.bytes_per_sequence
    monkeypatch.setattr("rollout_grpc.engine.build.free_memory", lambda _: 4 * 2 * 12 * state)
    engine, rng = family.engine(), random.Random(5)
    assert "state of 8 sequences" in engine.lines[-2]
    assert "keeps up to 4 recurrent states" in engine.lines[-1]
    assert engine.engine._runner._operators.recurrence._pools[0].shape[0] == 1 + 12
    first, second, third = (tokens(rng, 20) for _ in range(3))
    prompts = [first, second, first, third, first, second]
    calls = [engine.generate(prompt, max_tokens=1) for prompt in prompts]
    assert [call.cached_prompt_tokens for call in calls] == [0, 0, 19, 0, 19, 0]
    for call in calls:
        assert_right(call, family.old)


def test_the_portable_operators_serve_it_only_if_they_are_asked_to(family):
    assert SteppedEngine(family.folder, portable=True).parts.runner == "native"
    assert check_batches(family.old, family.folder, portable=True, runner="flat").runner == "flat"


@pytest.mark.parametrize("delta", [False, True], ids=["Mamba-2", "gated delta rule"])
@pytest.mark.parametrize("value_size", [5, 32, 181])
def test_the_kernel_equals_the_portable_scan_and_ignores_its_batch(delta, value_size):
    torch.manual_seed(0)
    query, key = torch.randn(2, 24, 2, 12) / 4
    gates = torch.rand(2, 24, 6)
    inputs = ScanInputs(
        query, key, torch.randn(24, 6, value_size), gates[0], gates[1] if delta else None
    )

    def run(recurrence, steps):
        out = torch.zeros_like(inputs.value)
        recurrence.allocate(2)
        for step in steps:
            spans = [Span.of(rows, rows, row=row, start=rows[0] % 12) for row, rows in step]
            rows = [each for _, part in step for each in part]
            recurrence.prepare(FlatBatch(spans, torch.device("cpu")))
            out[rows] = recurrence.scan(ScanInputs(*(x if x is None else x[rows] for x in inputs)))
        return out

    together = [[(0, range(11)), (1, range(12, 14))], [(0, range(11, 12)), (1, range(14, 24))]]
    alone = [[(1, range(12, 24))], [(0, range(12))]]
    right = run(Recurrence(), alone)
    for kernels in (load_kernels(torch.float32, target) for target in INSTRUCTION_SETS):
        got = run(KernelRecurrence(kernels), together)
        assert (got - right).abs().max() < 1e-5
        assert got.equal(run(KernelRecurrence(kernels), alone))
