"""Drafts change no sample, and the engine makes as many as pay."""

import random
import time

import numpy as np
import pytest
import torch

from rollout_grpc.core.weights import InFlight
from rollout_grpc.engine.speculator import Speculator
from tests.engine.test_adapters import follows, load
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model, tiny_moe
from tests.support.speculation import always_draft
from tests.support.weights import lora_model

SCHEMA = """{"type": "object", "required": ["colour", "count"], "additionalProperties": false,
"properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer"}}}"""
OPTIONS = [
    {},
    {"temperature": 0},
    {"top_p": 0.6, "min_p": 0.05, "return_sampling_mask": True},
    {"top_k": 3, "top_logprobs": 3},
    {"repetition_penalty": 1.4, "return_raw_logprobs": True, "return_entropy": True},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3, "allowed_token_ids": (5, 6, 7, 8)},
    {"stop": ("cab",), "allowed_token_ids": (64, 65, 66)},
    {"bad_words": ("cd", "ddd"), "allowed_token_ids": (66, 67, 68), "logit_bias": ((67, 2.0),)},
    {"min_tokens": 9, "stop_token_ids": (5,), "allowed_token_ids": (5, 6, 7)},
    {"json_schema": SCHEMA, "ignore_eos": False, "return_raw_logprobs": True},
    {"regex": "(north|south)(-(east|west))+", "ignore_eos": False},
    {"adapter": "tuned"},
]
FIELDS = ("token_ids", "text", "finish_reason", "sampling_masks", "routed_experts")
NUMBERS = ("logprobs", "top_logprobs", "raw_logprobs", "entropies")


@pytest.fixture(scope="module")
def moe():
    return tiny_moe()


@pytest.fixture(scope="module")
def folder(moe, tmp_path_factory):
    return save_checkpoint(moe, tmp_path_factory.mktemp("moe"))


def crowd(engine, seed, model, choices):
    """Groups that arrive at any time, some with a seed that was used before, among commits."""
    rng, calls = random.Random(seed), []
    for options in rng.sample(choices, len(choices)):
        prompt = rng.choices(range(60, 70), k=rng.randint(1, 12))
        for _ in range(3):
            fields = {"seed": rng.randrange(2), "max_tokens": rng.randint(10, 30)} | options
            calls.append(engine.start(prompt, stream=rng.random() < 0.5, **fields))
            engine.step(rng.randint(1, 12))
            if rng.random() < 0.15:
                engine.commit(
                    model, rng.choice([InFlight.KEEP, InFlight.RECOMPUTE, InFlight.DRAIN])
                )
    engine.finish()
    assert engine.scheduler.cache.used == 0
    return calls


@pytest.mark.parametrize("kind", ["kernels", "overlapped", "experts", "portable"])
def test_samples_are_the_same_with_drafts_and_without(kind, moe, model, tmp_path, monkeypatch):
    always_draft(monkeypatch)
    exact = kind in ("kernels", "overlapped")
    served = model if exact else moe
    folder = save_checkpoint(served, tmp_path)
    options = {"deterministic": exact, "portable": kind == "portable", "kv_cache_tokens": 56}
    engines = [
        SteppedEngine(folder, kind == "overlapped", speculation=mode, **options)
        for mode in ("off", "on")
    ]
    torch.manual_seed(0)
    adapter = lora_model(served, 1, target_modules=["q_proj", "o_proj"])
    for engine in engines:
        load(engine, "tuned", adapter)
    choices = OPTIONS if exact else [*OPTIONS, {"return_routed_experts": True}]
    for seed in range(2 if exact else 1):
        runs = [crowd(engine, seed, served, choices) for engine in engines]
        for wanted, got in zip(*runs, strict=True):
            for name in FIELDS + NUMBERS * exact:
                assert getattr(got, name) == getattr(wanted, name), name
            assert got.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
    without, counters = (engine.engine.counters for engine in engines)
    assert without.drafted_tokens == 0
    assert 100 < counters.accepted_tokens < counters.drafted_tokens - 100
    assert counters.generated_tokens == without.generated_tokens
    assert counters.preemptions or not exact


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_from_older_weights_give_the_new_weights_logprobs(overlap, tmp_path, monkeypatch):
    always_draft(monkeypatch)
    models = [tiny_model(seed=0), tiny_model(seed=1)]
    engine = SteppedEngine(save_checkpoint(models[0], tmp_path), overlap, speculation="on")
    first = engine.generate([1, 2, 3], seed=0, max_tokens=50)
    again = engine.start([1, 2, 3], seed=0, max_tokens=50)
    engine.step(3)
    engine.commit(models[1], InFlight.RECOMPUTE, policy_version=1)
    engine.finish()
    old = again.policy_versions.count(0)
    assert 3 < old < 30
    assert again.token_ids[:old] == first.token_ids[:old]
    by_version = [oracle_logprobs(model, again.prompt, again.token_ids) for model in models]
    right = [by_version[version][at] for at, version in enumerate(again.policy_versions)]
    assert again.logprobs == pytest.approx(right, abs=1e-4)


def test_drafts_come_from_the_prompt_a_sibling_an_earlier_sample_and_a_grammar(
    folder, moe, monkeypatch
):
    always_draft(monkeypatch)
    engine, text = SteppedEngine(folder, speculation="on"), tuple(range(100, 141))

    def steps(prompt, **fields):
        engine.start(prompt, **fields)
        return engine.finish()

    assert steps([1, 2], script=(text,)) == len(text)
    assert steps([1, 2], script=(text,)) < 12
    assert steps([1, 3], script=(text,)) == len(text)
    assert steps([*text, 4], script=(text,)) < 12
    assert steps([5], choices=("0123456789 cdefghijklmnopqrstuvwxyz",), ignore_eos=False) < 12
    leader = engine.start([6], seed=0, max_tokens=200)
    engine.step(60)
    sibling = engine.start([6], seed=0, max_tokens=40)
    engine.step(12)
    assert (len(sibling.token_ids), leader.results) == (40, [])
    assert follows(sibling, moe)


@pytest.mark.parametrize("limit", [{"kv_cache_tokens": 100}, {"max_sequences": 1}])
def test_it_drafts_while_a_call_waits_for_room(limit, folder, monkeypatch):
    always_draft(monkeypatch)
    engine, text = SteppedEngine(folder, speculation="on", **limit), tuple(range(100, 141))
    running = engine.start([*text, 4], script=(text,))
    engine.start(list(range(70)), max_tokens=1)
    engine.step(12)
    assert tuple(running.token_ids) == text


@pytest.mark.parametrize(("cheap_rows", "drafts"), [(1000, True), (0.01, False)])
def test_it_drafts_only_where_rows_turn_out_cheap(cheap_rows, drafts, folder, monkeypatch):
    """The clock stands still, but for a made-up time for each step."""
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    observe = Speculator.observe
    monkeypatch.setattr(
        Speculator,
        "observe",
        lambda self, rows, _, serial: observe(self, rows, 1 + rows / cheap_rows, serial=serial),
    )
    engine, rng = SteppedEngine(folder, speculation="on"), np.random.default_rng(0)
    for prompt in range(8):
        before = engine.engine.counters
        script = tuple(rng.choice([5, 6, 7], 100, p=[0.6, 0.3, 0.1]).tolist())
        engine.generate([prompt], script=(script,))
    drafted = engine.engine.counters.drafted_tokens - before.drafted_tokens
    assert drafted > 100 if drafts else drafted < 15


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {"speculation": "off"}, "speculation off;"),
        ("llama", {"runner": "native"}, "off, since this runner's cache cannot be cut back"),
        ("mistral", {"runner": "native"}, "off, since this runner's cache cannot be cut back"),
        ("lfm2", {}, "speculation off, since a recurrent state cannot be cut back"),
    ],
)
def test_the_start_up_line_says_when_it_is_off(family, options, words, tmp_path, monkeypatch):
    always_draft(monkeypatch)
    layers = {
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        "mistral": {"sliding_window": 2},
    }.get(family, {})
    folder = save_checkpoint(tiny_model(family, **layers), tmp_path)
    engine = SteppedEngine(folder, **{"speculation": "on"} | options)
    assert words in engine.parts.description
    engine.generate([1, 2] * 5, script=((1, 2) * 5,))
    assert engine.engine.counters.drafted_tokens == 0
