"""Models with recurrent layers on the flat runner, which keeps their states in its prefix cache."""

import random

import pytest
import torch

from rollout_grpc.core.errors import ServerError
from rollout_grpc.core.weights import InFlight
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cpu.build import load_kernels
from rollout_grpc.ops.cpu.recurrent import KernelRecurrence
from rollout_grpc.ops.recurrence import Recurrence, ScanInputs
from rollout_grpc.scheduling.plan import Span
from tests.engine.test_adapters import load
from tests.families.checks import check_batches
from tests.families.shrinking import VOCAB_SIZE, build
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs
from tests.support.weights import lora_model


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


def test_each_turn_computes_only_its_new_tokens(family):
    engine, rng = family.engine(), random.Random(0)
    histories = [[] for _ in range(3)]
    for turn in range(3):
        calls = [engine.start(past + tokens(rng, 20), max_tokens=6) for past in histories]
        engine.finish()
        for call, past in zip(calls, histories, strict=True):
            assert call.cached_prompt_tokens == (len(past) - 1 if turn else 0)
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


def test_every_logprob_is_right_through_preemptions_and_updates(family):
    engine = family.engine(kv_cache_tokens=120, max_step_tokens=24, max_sequences=4)
    rng, models, calls = random.Random(2), [family.old], []
    stems = [tokens(rng, 30) for _ in range(2)]
    for step in range(90):
        if step % 5 == 0:
            prompt = rng.choice(stems)[: rng.choice([3, 30])] + tokens(rng, rng.choice([1, 18]))
            calls.append(engine.start(prompt, max_tokens=rng.randint(1, 30), seed=step))
        if step % 23 == 22:
            models.append([family.old, family.new][len(models) % 2])
            engine.commit(
                models[-1], [InFlight.RECOMPUTE, InFlight.ABORT, InFlight.DRAIN][step % 3]
            )
        engine.step()
    engine.finish()
    assert engine.scheduler.preemptions
    for call in calls:
        right = {
            v: oracle_logprobs(models[v], call.prompt, call.token_ids)
            for v in {*call.policy_versions}
        }
        wanted = [right[version][at] for at, version in enumerate(call.policy_versions)]
        assert call.logprobs == pytest.approx(wanted, abs=2e-4)


def test_a_step_that_fails_halfway_spoils_no_other_samples_state(family):
    engine, seen = family.engine(), []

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
    targets = ["q_proj", "in_proj", "in_proj_qkv"]
    models = {"": family.old, "tuned": lora_model(family.old, 1, target_modules=targets)}
    load(engine, "tuned", models["tuned"])
    calls = [(name, engine.start(prompt, adapter=name, max_tokens=4)) for name in [*models] * 2]
    engine.finish()
    for name, call in calls:
        assert_right(call, models[name])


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
        for step in steps:
            spans = [Span.of(rows, rows, row=row, start=rows[0] % 12) for row, rows in step]
            rows = [each for _, part in step for each in part]
            recurrence.prepare(FlatBatch(spans, torch.device("cpu")))
            out[rows] = recurrence.scan(ScanInputs(*(x if x is None else x[rows] for x in inputs)))
        return out

    together = [[(0, range(11)), (1, range(12, 14))], [(0, range(11, 12)), (1, range(14, 24))]]
    alone = [[(1, range(12, 24))], [(0, range(12))]]
    kernels = load_kernels(torch.float32)
    got = run(KernelRecurrence(kernels), together)
    assert (got - run(Recurrence(), alone)).abs().max() < 1e-5
    assert got.equal(run(KernelRecurrence(kernels), alone))
