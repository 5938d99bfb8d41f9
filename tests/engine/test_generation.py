import math

import pytest
import torch

from rollout_grpc.core.errors import InvalidRequestError, ServerError
from rollout_grpc.core.generation import FinishReason
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model, tiny_tokenizer

PROMPT = list(range(20, 84))


def test_calls_that_arrive_together_compute_their_prompt_once(engine):
    calls = [engine.start(PROMPT, max_tokens=4, seed=seed) for seed in range(8)]
    engine.step()
    assert engine.scheduler.cache.used == len(PROMPT)
    assert engine.finish() == 3
    assert [call.cached_prompt_tokens for call in calls] == [0] + [len(PROMPT) - 1] * 7


def test_a_later_turn_reuses_the_earlier_turns(engine, old):
    first = engine.generate(PROMPT, max_tokens=10, seed=0)
    second = engine.generate([*PROMPT, *first.token_ids, 5, 6], max_tokens=5)
    assert second.cached_prompt_tokens == len(PROMPT) + 9
    right = oracle_logprobs(old, second.prompt, second.token_ids)
    assert second.logprobs == pytest.approx(right, abs=1e-4)


def test_a_long_prompt_is_prefilled_in_chunks_while_others_go_on(folder):
    engine = SteppedEngine(folder, max_step_tokens=16)
    early = engine.start([1, 2], max_tokens=50, stream=True)
    late = engine.start(PROMPT, max_tokens=1)
    engine.step(4)
    assert (len(early.token_ids), late.results) == (4, [])
    engine.step()
    assert late.finish_reason is FinishReason.LENGTH


@pytest.mark.parametrize("portable", [False, True])
def test_preempted_samples_resume_with_the_same_result(folder, portable):
    def run(slots):
        engine = SteppedEngine(folder, kv_cache_tokens=slots, portable=portable)
        calls = [engine.start(PROMPT[i : i + 9], max_tokens=40, seed=i) for i in range(6)]
        preempted = False
        while engine.step():
            preempted |= any(job.started for job in engine.scheduler.waiting)
        return calls, preempted

    (roomy, _), (tight, preempted) = run(4096), run(70)
    assert preempted
    for wanted, got in zip(roomy, tight, strict=True):
        assert got.token_ids == wanted.token_ids
        assert got.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_cancelled_calls_leave_at_the_next_step_and_change_no_survivor(folder):
    alone = SteppedEngine(folder).generate(PROMPT, max_tokens=30, seed=1)
    engine = SteppedEngine(folder, max_sequences=20)
    doomed = [engine.start(PROMPT, max_tokens=400) for _ in range(5)]
    survivor = engine.start(PROMPT, max_tokens=30, seed=1)
    doomed += [engine.start(PROMPT[i:], max_tokens=400) for i in range(50)]
    engine.step(5)
    assert engine.scheduler.waiting
    for call in doomed:
        engine.engine.cancel(call.jobs)
    engine.step()
    assert list(engine.scheduler) == survivor.jobs
    engine.finish()
    assert survivor.token_ids == alone.token_ids
    assert engine.scheduler.cache.used == 0


def test_a_sample_ends_at_the_end_of_the_context(folder):
    call = SteppedEngine(folder, max_model_len=70).generate(PROMPT, max_tokens=1000)
    assert (len(call.token_ids), call.finish_reason) == (6, FinishReason.LENGTH)


def test_a_generation_config_supplies_its_end_of_sequence_ids_and_nothing_else(engine, tmp_path):
    free = engine.generate(PROMPT, max_tokens=12, seed=4)
    model = tiny_model()
    model.generation_config.update(
        do_sample=True, top_k=1, repetition_penalty=3.0, eos_token_id=[299, free.token_ids[7]]
    )
    configured = SteppedEngine(save_checkpoint(model, tmp_path))
    call = configured.generate(PROMPT, max_tokens=12, seed=4, ignore_eos=False)
    length = free.token_ids.index(free.token_ids[7]) + 1
    assert (call.token_ids, call.logprobs) == (free.token_ids[:length], free.logprobs[:length])
    assert call.finish_reason is FinishReason.STOP


def test_token_ids_are_used_as_given(engine, old):
    tokenizer = tiny_tokenizer()
    apart = tokenizer.convert_tokens_to_ids(["a", "b"])
    assert tokenizer.encode("ab") == [256]
    call = engine.generate(apart, max_tokens=4)
    assert call.prompt_tokens == 2
    assert call.logprobs == pytest.approx(oracle_logprobs(old, apart, call.token_ids), abs=1e-4)


def test_a_stop_string_ends_the_sample_and_streaming_does_not_change_the_text(engine):
    free = engine.generate(PROMPT, max_tokens=200, seed=2)
    assert free.text == tiny_tokenizer().decode(free.token_ids, skip_special_tokens=True)
    stop = next(free.text[i : i + 3] for i in range(20, 150) if free.text[i : i + 3].isascii())
    for stream in (False, True):
        call = engine.generate(PROMPT, max_tokens=200, seed=2, stop=(stop,), stream=stream)
        assert call.text == free.text[: free.text.index(stop)]
        assert call.finish_reason is FinishReason.STOP
        assert tiny_tokenizer().decode(call.token_ids).endswith(stop)


@pytest.mark.parametrize("portable", [False, True])
def test_logits_that_turn_nan_fail_their_request_alone(portable, tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    engine = SteppedEngine(save_checkpoint(model, tmp_path), portable=portable)
    engine.parts.store.served("model.embed_tokens.weight")[7] = math.nan
    calls = [engine.start([1, 2, last], max_tokens=3, temperature=0) for last in (6, 7, 8)]
    engine.finish()
    (error,) = calls.pop(1).results
    assert isinstance(error, ServerError)
    assert "NaN" in str(error)
    for call in calls:
        right = oracle_logprobs(model, call.prompt, call.token_ids)
        assert call.logprobs == pytest.approx(right, abs=1e-4)
    assert engine.scheduler.cache.used == 0


def test_a_step_that_raises_fails_only_the_request_that_causes_it(engine, old):
    def explode_on_token_seven(module, inputs):
        if isinstance(module, torch.nn.Embedding) and (inputs[0] == 7).any():
            raise torch.OutOfMemoryError("no room")

    early = engine.start(PROMPT, max_tokens=6, temperature=0)
    engine.step(2)
    culprit = engine.start([1, 2, 3, 7], max_tokens=4)
    follower = engine.start([1, 2, 3, 4], max_tokens=4, temperature=0)
    with torch.nn.modules.module.register_module_forward_pre_hook(explode_on_token_seven):
        engine.finish()
    assert "no room" in str(culprit.results[0])
    for call in (early, follower):
        right = oracle_logprobs(old, call.prompt, call.token_ids)
        assert call.logprobs == pytest.approx(right, abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "fields", "named"),
    [
        ([1] * 512, {}, "512 tokens, but the context holds 512"),
        ([1] * 600, {}, "600 tokens, but the context holds 512"),
        ("x" * 600, {}, "600 tokens"),
        ([], {}, "0 tokens"),
        ([1, 300], {}, "300 at position 1"),
        ([1, -100], {}, "-100 at position 1"),
        ([1], {"stop_token_ids": (999,)}, "stop_token_ids has 999"),
        ([1], {"top_logprobs": 301}, "top_logprobs is 301"),
        ([1], {"n": 0}, "n must be at least 1"),
        ([1], {"n": 10**6}, "n comes to 1,000,000"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"temperature": math.inf}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"min_p": math.nan}, "min_p"),
        ([1], {"top_k": -2}, "top_k"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"stop": ("",)}, "empty string"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(engine, prompt, fields, named):
    with pytest.raises(InvalidRequestError, match=named):
        engine.start(prompt, **fields)


def test_a_special_token_is_a_stop_string_but_no_part_of_one(engine):
    special = engine.parts.admission.codec.tokenizer.convert_tokens_to_ids("<|im_start|>")
    call = engine.generate([1, 2], script=((40, special, 41, 42),), stop=("<|im_start|>",))
    assert call.token_ids == [40, special]
    with pytest.raises(InvalidRequestError, match="special token"):
        engine.start([1, 2], stop=("<|im_start|>user",))
