"""Planning a step while the last one is in flight, or checking a draft, changes no result."""

import math
import random
from collections import Counter

import pytest
import torch

from rollout_grpc.core.errors import ServerError
from rollout_grpc.core.weights import InFlight
from tests.engine.test_routed_experts import check
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model, tiny_moe

OPTIONS = [
    {},
    {"temperature": 0},
    {"top_p": 0.8, "return_sampling_mask": True},
    {"top_k": 9, "top_logprobs": 3},
    {"repetition_penalty": 1.4},
    {"stop": ("a", "b", "c", "d")},
    {"script": ((5, 6, 7, 8),)},
]


def random_call(rng):
    prompt = [*range(rng.choice([1, 12])), *rng.choices(range(250), k=rng.randint(1, 12))]
    if rng.random() < 0.15:
        return lambda engine: engine.start_scoring(prompt, k=2)
    fields = rng.choice(OPTIONS) | {
        "seed": rng.getrandbits(32),
        "max_tokens": rng.randint(1, 30),
        "stop_token_ids": tuple(rng.sample(range(300), 12)),
        "stream": True,
    }
    return lambda engine: engine.start(prompt, **fields)


def play(engine, seed, models):
    """The same events, before the same steps. Gives the calls that were not cancelled."""
    rng, calls = random.Random(seed), []
    engine.commit(models[0], policy_version=0)
    for _ in range(80):
        event = rng.choices(["arrive", "cancel", "abort", "commit", ""], [10, 1, 0.3, 2, 14])[0]
        if event == "arrive":
            calls.append(random_call(rng)(engine))
        elif event == "cancel" and calls:
            engine.engine.cancel(calls.pop(rng.randrange(len(calls))).jobs)
        elif event == "abort":
            engine.engine.abort(None)
        elif event == "commit":
            engine.commit(rng.choice(models), rng.choice(list(InFlight)))
        engine.step()
    engine.finish()
    assert engine.scheduler.cache.used == 0
    return calls


def outcome(call):
    """All but the count of cached tokens, which a sample that ends a step later can change."""
    fields = "token_ids logprobs policy_versions text finish_reason top_logprobs sampling_masks"
    return [
        [getattr(result, name, None) for name in (*fields.split(), "positions", "args")]
        for result in call.results
    ]


def test_both_loops_give_the_same_bits_under_the_same_events(folder, old, new):
    """`recompute` preempts every sample, and `keep` leaves them caches that no oracle has."""
    plain, overlapped = (SteppedEngine(folder, on, deterministic=True) for on in (False, True))
    seen = Counter()
    for seed in range(12):
        wanted, got = (play(engine, seed, [old, new]) for engine in (plain, overlapped))
        assert list(map(outcome, got)) == list(map(outcome, wanted))
        for results in (call.results for call in got):
            seen[getattr(results[-1], "finish_reason", "scored")] += 1
            seen["updated"] += len({getattr(r, "policy_versions", 0) for r in results} - {()}) > 1
    assert all(seen[kind] > 10 for kind in ("stop", "length", "abort", "scored", "updated"))


def test_both_loops_give_the_same_bits_in_a_cache_that_is_too_small(folder, old):
    """They preempt at different steps there, so each update comes once the engine is idle."""
    options = {"deterministic": True, "kv_cache_tokens": 90, "max_step_tokens": 12}
    engines = [SteppedEngine(folder, on, max_sequences=6, **options) for on in (False, True)]

    def crowd(engine, seed):
        rng, calls = random.Random(seed), []
        engine.commit(tiny_model(seed=seed))
        for _ in range(20):
            calls.append(random_call(rng)(engine))
            engine.step(rng.randint(1, 3))
            if rng.random() < 0.1:
                engine.engine.cancel(calls.pop(rng.randrange(len(calls))).jobs)
        engine.finish()
        joined = ("token_ids", "logprobs", "policy_versions", "text")
        samples = [c for c in calls if hasattr(c.results[0], "token_ids")]
        scored = [c.positions for c in calls if c not in samples]
        return [[getattr(call, name) for name in joined] for call in samples], scored

    for seed in range(6):
        assert crowd(engines[1], seed) == crowd(engines[0], seed)
    assert all(engine.scheduler.preemptions > 10 for engine in engines)


def test_the_next_step_is_launched_before_a_token_has_reached_the_host(folder):
    engine = SteppedEngine(folder, overlap=True)
    call = engine.start([1, 2, 3], max_tokens=9, stream=True)
    engine.step(3)
    assert (len(call.token_ids), call.jobs[0].token_ids[-1]) == (2, ~0)
    assert call.jobs[0].computed == 3 + 2


@pytest.mark.parametrize("fault", ["nan", "exception"])
def test_a_fault_with_a_step_in_flight_fails_its_request_alone(fault, tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    engine = SteppedEngine(save_checkpoint(model, tmp_path), overlap=True)
    if fault == "nan":
        engine.parts.store.served("model.embed_tokens.weight")[7] = math.nan

    def explode(module, inputs):
        if fault != "nan" and isinstance(module, torch.nn.Embedding) and (inputs[0] == 7).any():
            raise torch.OutOfMemoryError("no room")

    calls = [engine.start([1, 2], script=((4, 5, last, 9, 9, 9),)) for last in (6, 7, 8)]
    with torch.nn.modules.module.register_module_forward_pre_hook(explode):
        engine.finish()
    assert [type(result) for result in calls.pop(1).results] == [ServerError]
    for call in calls:
        right = oracle_logprobs(model, [1, 2], call.token_ids)
        assert (len(right), call.logprobs) == (6, pytest.approx(right, abs=1e-4))
    assert engine.scheduler.cache.used == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_sample_yields_as_many_tokens_as_its_draft_has_right_and_is_cut_back(overlap, tmp_path):
    moe, rng = tiny_moe(), random.Random(0)
    engine = SteppedEngine(save_checkpoint(moe, tmp_path), overlap, kv_cache_tokens=150)
    fields = {"max_tokens": 60, "return_routed_experts": True, "top_logprobs": 2, "stream": True}
    wanted = [engine.generate([1, 2, 3], seed=seed, **fields) for seed in range(3)]
    calls = [engine.start([1, 2, 3], seed=seed, **fields) for seed in range(3)]
    while engine.step():
        for call, plain in zip(calls, wanted, strict=True):
            (job,) = call.jobs
            ahead = plain.token_ids[len(job.token_ids) - 3 :]
            job.propose([*ahead[: rng.randrange(5)], *rng.choices(range(300), k=2)])
    for call, plain in zip(calls, wanted, strict=True):
        assert call.token_ids == plain.token_ids
        assert (len(call.top_logprobs), max(len(p.token_ids) for p in call.results)) == (60, 5)
        check(moe, call)
    assert engine.scheduler.cache.used == 0
