import pytest
import torch
from transformers import DynamicCache

from rollout_grpc.core.errors import UnavailableError
from rollout_grpc.core.generation import FinishReason
from rollout_grpc.core.weights import InFlight
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs

PROMPT = list(range(20, 84))


def interrupted(engine, new, in_flight):
    """A 200-token sample that has 10 tokens when the commit comes, and one that comes with it."""
    call = engine.start(PROMPT, max_tokens=200, seed=0, stream=True)
    engine.step(10)
    commit = engine.commit(new, in_flight)
    later = engine.start(PROMPT, max_tokens=5)
    engine.finish()
    assert commit.result(0)[0] == 1
    assert (later.policy_versions, later.cached_prompt_tokens < 64) == ([1] * 5, True)
    assert later.logprobs == pytest.approx(oracle_logprobs(new, PROMPT, later.token_ids), abs=1e-4)
    return call


def test_keep_goes_on_under_the_new_weights_with_the_old_cache(engine, old, new):
    call = interrupted(engine, new, InFlight.KEEP)
    assert call.policy_versions == [0] * 10 + [1] * 190
    tokens, cache = torch.tensor([PROMPT + call.token_ids]), DynamicCache()
    with torch.no_grad():
        before = old(tokens[:, :73], None, None, cache).logits[0, 63:]
        after = new(tokens[:, 73:-1], None, None, cache).logits[0]
    right = torch.cat([before, after]).log_softmax(-1)[range(200), call.token_ids]
    assert call.logprobs == pytest.approx(right.tolist(), abs=1e-4)


def test_recompute_goes_on_as_if_the_new_weights_had_always_been_served(engine, old, new):
    call = interrupted(engine, new, InFlight.RECOMPUTE)
    assert call.policy_versions == [0] * 10 + [1] * 190
    before, after = (oracle_logprobs(model, PROMPT, call.token_ids) for model in (old, new))
    assert call.logprobs == pytest.approx(before[:10] + after[10:], abs=1e-4)


def test_drain_finishes_under_the_old_weights(engine, old, new):
    call = interrupted(engine, new, InFlight.DRAIN)
    assert call.policy_versions == [0] * 200
    assert call.logprobs == pytest.approx(oracle_logprobs(old, PROMPT, call.token_ids), abs=1e-4)


def test_abort_returns_what_there_is(engine, new):
    call = interrupted(engine, new, InFlight.ABORT)
    assert (call.policy_versions, call.finish_reason) == ([0] * 10, FinishReason.ABORT)


@pytest.mark.parametrize("in_flight", InFlight)
def test_a_prompt_that_is_half_prefilled_starts_again(folder, new, in_flight):
    engine = SteppedEngine(folder, max_step_tokens=16)
    call = engine.start(PROMPT, max_tokens=5)
    engine.step(2)
    engine.commit(new, in_flight)
    engine.finish()
    assert call.logprobs == pytest.approx(oracle_logprobs(new, PROMPT, call.token_ids), abs=1e-4)


def test_a_repeated_label_still_empties_the_prefix_cache(engine, new):
    engine.generate(PROMPT, max_tokens=1)
    engine.commit(new, policy_version=0)
    call = engine.generate(PROMPT, max_tokens=5)
    assert (call.cached_prompt_tokens, call.policy_versions) == (0, [0] * 5)
    assert call.logprobs == pytest.approx(oracle_logprobs(new, PROMPT, call.token_ids), abs=1e-4)


def test_a_request_waits_for_its_version_without_holding_up_others(engine, new):
    patient = engine.start(PROMPT, max_tokens=2, min_policy_version=5)
    assert engine.generate(PROMPT, max_tokens=2).policy_versions == [0, 0]
    engine.commit(new, policy_version=4)
    engine.finish()
    assert not patient.results
    engine.commit(new, policy_version=6)
    engine.finish()
    assert patient.policy_versions == [6, 6]


def test_a_withdrawn_commit_never_happens(engine, old, new):
    engine.start(PROMPT, max_tokens=20)
    engine.step()
    commit = engine.commit(new, InFlight.DRAIN)
    held = engine.start(PROMPT, max_tokens=3)
    engine.step(5)
    assert not held.results
    assert commit.cancel()
    engine.finish()
    assert held.logprobs == pytest.approx(oracle_logprobs(old, PROMPT, held.token_ids), abs=1e-4)


def test_stopping_fails_whatever_is_open(engine, new):
    call, commit = engine.start(PROMPT), engine.commit(new)
    engine.engine.stop()
    engine.engine.run()
    assert isinstance(call.results[0], UnavailableError)
    assert isinstance(commit.exception(0), UnavailableError)
    with pytest.raises(UnavailableError):
        engine.start(PROMPT)
