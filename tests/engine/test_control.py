import pytest

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import (
    ConflictError,
    DeadlineExceededError,
    OverloadedError,
    PreconditionError,
)
from rollout_grpc.core.generation import FinishReason, GenerateRequest, Resumption
from rollout_grpc.core.weights import InFlight
from rollout_grpc.engine.queueing import QueueLimit
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs

PROMPT = list(range(20, 60))


def is_right(call, model):
    return call.logprobs == pytest.approx(oracle_logprobs(model, PROMPT, call.token_ids), abs=1e-4)


def done(engine, future):
    engine.step()
    return future.result(0)


def test_a_pause_holds_every_request_but_not_an_update(engine, new):
    running = engine.start(PROMPT, max_tokens=10, stream=True)
    engine.step(3)
    done(engine, engine.engine.pause(60))
    waiting = engine.start(PROMPT, max_tokens=2)
    assert done(engine, engine.commit(new))[0] == 1
    assert (engine.finish(), len(running.token_ids), waiting.results) == (0, 3, [])
    engine.engine.pause(0)
    engine.finish()
    assert running.policy_versions == [0] * 3 + [1] * 7
    assert is_right(waiting, new)


def test_an_update_drains_a_paused_server(engine, old, new):
    call = engine.start(PROMPT, max_tokens=10)
    engine.step(3)
    engine.engine.pause(60)
    commit = engine.commit(new, InFlight.DRAIN)
    engine.finish()
    assert (commit.result(0)[0], engine.engine.paused) == (1, True)
    assert is_right(call, old)


def test_an_abort_ends_the_named_calls_with_what_they_have(folder, old):
    engine = SteppedEngine(folder, max_sequences=2)
    named, other, queued = (
        engine.start(PROMPT, max_tokens=9, request_id=name) for name in ("a", "b", "a")
    )
    scoring = engine.start_scoring(PROMPT, request_id="a")
    engine.step(4)
    assert done(engine, engine.engine.abort("a")) == 3
    assert (len(named.token_ids), named.finish_reason) == (4, FinishReason.ABORT)
    assert is_right(named, old)
    assert (queued.token_ids, queued.finish_reason) == ([], FinishReason.ABORT)
    assert isinstance(scoring.results[0], ConflictError)
    assert not other.results
    assert done(engine, engine.engine.abort(None)) == 1
    assert engine.scheduler.cache.used == 0


def test_a_sample_sleeps_and_goes_on_unchanged(engine, new):
    undisturbed = engine.generate(PROMPT, max_tokens=12, seed=3)
    call = engine.start(PROMPT, max_tokens=12, seed=3)
    engine.step(5)
    done(engine, engine.engine.sleep(SleepLevel.CACHE))
    assert (engine.finish(), engine.scheduler.cache.used) == (0, 0)
    with pytest.raises(PreconditionError, match="drained"):
        done(engine, engine.commit(new, InFlight.DRAIN))
    done(engine, engine.engine.wake())
    engine.finish()
    assert call.token_ids == undisturbed.token_ids
    assert call.logprobs == pytest.approx(undisturbed.logprobs, abs=1e-4)


def test_only_an_update_ends_the_deeper_sleep(engine, new):
    done(engine, engine.engine.sleep(SleepLevel.WEIGHTS))
    call = engine.start(PROMPT, max_tokens=3)
    with pytest.raises(PreconditionError, match="whole update"):
        done(engine, engine.engine.wake())
    engine.commit(new)
    engine.finish()
    assert is_right(call, new)
    assert engine.engine.sleep_level is SleepLevel.AWAKE


def test_a_caller_that_does_not_read_gives_up_its_room_and_loses_nothing(folder, old):
    engine = SteppedEngine(folder, max_sequences=1)
    slow = engine.start(PROMPT, max_tokens=10, stream=True)
    engine.step(2)
    engine.stop_reading(slow)
    assert len(engine.generate([1, 2], max_tokens=5).token_ids) == 5
    assert (len(slow.token_ids), engine.scheduler.cache.used) == (2, 0)
    engine.catch_up(slow)
    engine.finish()
    assert len(slow.token_ids) == 10
    assert is_right(slow, old)


def test_a_caller_that_does_not_read_cannot_hold_up_a_drain(engine, new):
    slow = engine.start(PROMPT, max_tokens=10, stream=True)
    engine.step(2)
    engine.stop_reading(slow, seconds_ago=60)
    assert done(engine, engine.commit(new, InFlight.DRAIN))[0] == 1
    assert isinstance(slow.results[-1], DeadlineExceededError)


def test_a_resumed_sample_goes_on_as_it_would_have(engine):
    options = {"max_tokens": 30, "seed": 1, "stream": True, "repetition_penalty": 1.3, "n": 2}
    pieces = [p for p in engine.generate(PROMPT, stop=("never",), **options).results if p.index]
    token_ids = tuple(token for piece in pieces[:11] for token in piece.token_ids)
    sent = Resumption(1, token_ids, sum(len(piece.text) for piece in pieces[:11]))
    rest = engine.generate(PROMPT, stop=("never",), resume=(sent,), **options).results
    assert [(p.index, p.token_ids, p.text, p.prompt_tokens) for p in rest] == [
        (p.index, p.token_ids, p.text, p.prompt_tokens) for p in pieces[11:]
    ]


def test_a_script_has_true_logprobs_even_where_truncation_would_rule_it_out(engine, old):
    call = engine.generate(PROMPT, script=((5, 6, 7),), top_k=1, return_sampling_mask=True)
    assert (call.token_ids, call.sampling_masks) == ([5, 6, 7], [(), (), ()])
    assert is_right(call, old)


def test_the_counters_agree_with_a_known_load(engine):
    engine.generate(PROMPT, n=3, max_tokens=4)
    engine.start_scoring([1] * 10, start=4)
    engine.finish()
    counters = engine.engine.counters
    assert (counters.generated_tokens, counters.scored_positions) == (12, 6)
    assert (counters.prompt_tokens, counters.cached_prompt_tokens) == (3 * 40 + 9, 2 * 39)
    assert counters.finished_samples == sum(counters.first_token_counts) == 3


def test_the_queue_takes_any_request_while_it_has_room_at_all():
    queue = QueueLimit(4)

    def holding(n, **fields):
        return queue.holding(GenerateRequest(prompt_token_ids=(1,), n=n, **fields))

    with holding(3):
        with (
            holding(100),
            pytest.raises(OverloadedError, match="103 sequences") as refusal,
            holding(1),
        ):
            pass
        assert refusal.value.retry_after > 0
    queue._max_bytes = 1000
    with holding(1, images=(bytes(1000),)), pytest.raises(OverloadedError), holding(1):
        pass


@pytest.mark.parametrize(
    "room", [{"kv_cache_tokens": 512, "max_sequences": 8}, {"max_sequences": 1}], ids=str
)
def test_a_call_that_an_update_waits_for_gets_its_room_back(room, folder, old, new):
    engine = SteppedEngine(folder, max_step_tokens=128, **room)
    tokens = [7 * i % 300 for i in range(400)]
    scoring = engine.start_scoring(tokens)
    engine.step()
    engine.stop_reading(scoring)
    sample = engine.start([11 * i % 297 + 3 for i in range(400)], max_tokens=2)
    engine.step()
    engine.catch_up(scoring)
    commit = engine.commit(new)
    engine.finish()
    assert commit.done()
    logprobs = [position.logprob for position in scoring.positions]
    assert logprobs == pytest.approx(oracle_logprobs(old, tokens[:1], tokens[1:]), abs=1e-4)
    right = oracle_logprobs(new, sample.prompt, sample.token_ids)
    assert sample.logprobs == pytest.approx(right, abs=1e-4)
