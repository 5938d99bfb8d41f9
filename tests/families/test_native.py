"""The native runner offers what the flat one does, on a model that has keys and recurrent state."""

import pytest
import torch

from rollout_grpc.core.generation import FinishReason
from rollout_grpc.core.weights import InFlight
from tests.families.shrinking import build
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logits, oracle_logprobs

PROMPT = list(range(20, 50))


@pytest.fixture(scope="module")
def old():
    return build("lfm2", seed=0)


@pytest.fixture(scope="module")
def new():
    return build("lfm2", seed=1)


@pytest.fixture(scope="module")
def folder(old, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    old.save_pretrained(folder)
    return folder


def native_engine(folder, runner="native", **options):
    return SteppedEngine(folder, runner=runner, **options)


def exact(logprobs):
    return pytest.approx(logprobs, abs=1e-4)


def on_the_old_cache(old, new, call, count):
    """The logprobs after the first `count`, if the new weights take over the old ones' cache."""
    tokens, at = torch.tensor([call.prompt + call.token_ids]), len(call.prompt) + count - 1
    with torch.no_grad():
        before = old(tokens[:, :at], use_cache=True)
        name = next(name for name in ("cache", "past_key_values") if name in before)
        rows = [new(t[None], **{name: before[name]}).logits[0, 0] for t in tokens[:, at:-1].T]
    table = torch.stack(rows).log_softmax(-1)
    return table[range(len(rows)), call.token_ids[count:]].tolist()


@pytest.mark.parametrize("runner", ["native", "flat"])
@pytest.mark.parametrize("in_flight", InFlight)
def test_a_commit_meets_running_samples_as_its_mode_says(folder, old, new, in_flight, runner):
    engine = native_engine(folder, runner)
    calls = [engine.start(p, max_tokens=12, seed=0, stream=True) for p in (PROMPT, PROMPT[:21])]
    while len(calls[0].token_ids) < 5:
        engine.step()
    counts = [len(call.token_ids) for call in calls]
    engine.commit(new, in_flight)
    later = engine.generate(PROMPT, max_tokens=3)
    assert later.policy_versions == [1] * 3
    assert later.logprobs == exact(oracle_logprobs(new, PROMPT, later.token_ids))
    for call, count in zip(calls, counts, strict=True):
        before, after = (oracle_logprobs(m, call.prompt, call.token_ids) for m in (old, new))
        right, version = before, 0
        if in_flight is InFlight.KEEP:
            right, version = before[:count] + on_the_old_cache(old, new, call, count), 1
        elif in_flight is InFlight.RECOMPUTE:
            right, version = before[:count] + after[count:], 1
        rest = 0 if in_flight is InFlight.ABORT else 12 - count
        assert call.policy_versions == [0] * count + [version] * rest
        assert call.logprobs == exact(right)
        assert (call.finish_reason is FinishReason.ABORT) == (in_flight is InFlight.ABORT)


def test_a_new_call_does_not_copy_a_cache_from_before_a_commit(folder, new):
    engine = native_engine(folder)
    kept = engine.start(PROMPT, max_tokens=12, seed=0, stream=True)
    engine.step(5)
    engine.commit(new, InFlight.KEEP)
    continued = engine.generate(PROMPT + kept.token_ids, max_tokens=3)
    assert continued.logprobs == exact(oracle_logprobs(new, continued.prompt, continued.token_ids))
    assert continued.cached_prompt_tokens == 0


def test_a_long_sequence_is_scored_in_pieces_beside_a_sample(tmp_path):
    model = build("lfm2", seed=0)
    model.config.max_position_embeddings = 512
    model.save_pretrained(tmp_path)
    engine = native_engine(tmp_path, max_sequences=8, max_step_tokens=50)
    tokens = [(7 * i * i + i) % 160 for i in range(300)]
    beside = engine.start(PROMPT, max_tokens=6)
    call = engine.start_scoring(tokens, start=9, k=3, temperature=0.5)
    engine.finish()
    assert len(call.results) > 2
    table = (oracle_logits(model, tokens[:9], tokens[9:]) / 0.5).log_softmax(-1)
    for position, row, token in zip(call.positions, table, tokens[9:], strict=True):
        assert position.logprob == exact(row[token].item())
        assert position.top.logprobs == exact(row.topk(3).values.tolist())
    assert beside.logprobs == exact(oracle_logprobs(model, PROMPT, beside.token_ids))


def test_a_group_reads_its_prompt_once_and_survives_preemption(folder, old):
    engine = native_engine(folder, kv_cache_tokens=140)
    calls = [engine.start(PROMPT, max_tokens=20, seed=seed) for seed in range(4)]
    engine.finish()
    assert engine.scheduler.preemptions
    assert [call.cached_prompt_tokens for call in calls] == [0, 30, 30, 30]
    for call in calls:
        assert call.logprobs == exact(oracle_logprobs(old, PROMPT, call.token_ids))


def test_deterministic_samples_are_the_same_bits_alone_and_in_a_batch(folder):
    engine = native_engine(folder, deterministic=True)
    calls = [engine.start(PROMPT[:length], max_tokens=5, seed=0) for length in (3, 9, 9)]
    engine.finish()
    for call in calls:
        assert engine.generate(call.prompt, max_tokens=5, seed=0).logprobs == call.logprobs
