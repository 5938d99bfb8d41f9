"""Every option gives the distribution that its definition gives, however the engine is run."""

import math
import random
import re
from collections import Counter

import pytest
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import Resumption
from rollout_grpc.tokenization.formats import format_grammar
from tests.engine.test_adapters import load
from tests.support.engines import SteppedEngine
from tests.support.models import END_OF_TURN, VOCAB_SIZE, oracle_logits, tiny_tokenizer
from tests.support.sampling import definition
from tests.support.weights import lora_model

TOKENIZER = tiny_tokenizer()
GRAMMAR_TOKENIZER = from_tokenizer(TOKENIZER, VOCAB_SIZE)
A, B, C, SPACE, START = TOKENIZER.convert_tokens_to_ids([*"abcĠ", "<|im_start|>"])
PATTERN = r"[a-c]{2,9}-[0-9]{3}(, yes|, no)+"
SCHEMA = '{"type": "array", "items": {"enum": ["north", "south", 7]}, "minItems": 2, "maxItems": 5}'
OPTIONS = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.7, "repetition_penalty": 1.3},
    {"logit_bias": ((A, 6.0), (END_OF_TURN, 5.0), (7, -100.0)), "min_tokens": 9},
    {"allowed_token_ids": (A, B, C, SPACE), "bad_words": ("ca", "bcb"), "presence_penalty": 2},
    {"bad_words": ("a", "c"), "logit_bias": ((A, 50.0), (B, 3.0)), "repetition_penalty": 0.8},
    {"regex": PATTERN, "frequency_penalty": 0.5},
    {"json_schema": SCHEMA, "repetition_penalty": 1.2},
    {"choices": ("left", "least", "right"), "min_tokens": 8},
]
TRUNCATIONS = [{}, {"temperature": 0.6}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.9}]
REPORTS = {"return_raw_logprobs": True, "return_entropy": True, "return_sampling_mask": True}


def requests(seed):
    rng = random.Random(seed)
    common = {"max_tokens": 24, "ignore_eos": False, "stream": True} | REPORTS
    return [
        common | options | rng.choice(TRUNCATIONS) | {"seed": rng.getrandbits(32)}
        for options in OPTIONS
    ]


def run(engine, seed, **more):
    calls = [engine.start([5, 6, 7 + at], **each | more) for at, each in enumerate(requests(seed))]
    engine.finish()
    return calls


def edited(logits, params, sampled):
    """By the definitions, up to the repetition penalty. Also gives the count penalties."""
    banned = set(range(VOCAB_SIZE)) - set(params.allowed_token_ids or range(VOCAB_SIZE))
    for word in params.bad_words:
        for *start, last in (TOKENIZER.encode(word), TOKENIZER.encode(" " + word)):
            banned |= {last} if not start or sampled[-len(start) :] == start else set()
    if params.has_format:
        matcher = LLMatcher(GRAMMAR_TOKENIZER, format_grammar(params).source)
        assert matcher.consume_tokens(sampled)
        banned |= {token for token, bias in enumerate(matcher.compute_logit_bias()) if not bias}
    elif len(sampled) < params.min_tokens:
        banned.add(END_OF_TURN)
    logits, penalties = logits.clone(), torch.zeros(VOCAB_SIZE)
    logits[list(banned)] = -math.inf
    for token, bias in params.logit_bias:
        logits[token] += bias
    for token, count in Counter(sampled).items():
        penalties[token] = params.presence_penalty + count * params.frequency_penalty
    return logits, penalties


def check(model, call):
    params, tokens = call.jobs[0].request.sampling, call.token_ids
    table = oracle_logits(model, call.prompt, tokens)
    for at, (token, mask) in enumerate(zip(tokens, call.sampling_masks, strict=True)):
        logits, penalties = edited(table[at], params, tokens[:at])
        seen = list({*call.prompt, *tokens[:at]})
        logits[seen] *= params.repetition_penalty ** -logits[seen].sign()
        right = definition(logits - penalties, params, [])
        assert call.logprobs[at] == pytest.approx(right[token].item(), abs=2e-4)
        assert sorted(mask or range(VOCAB_SIZE)) == right.isfinite().nonzero()[:, 0].tolist()
    own = torch.distributions.Categorical(logits=table / (params.temperature or 1))
    assert call.raw_logprobs == pytest.approx(own.log_prob(torch.tensor(tokens)).tolist(), abs=2e-4)
    assert call.entropies == pytest.approx(own.entropy().tolist(), abs=2e-4)
    if params.regex and call.finish_reason == "stop":
        assert re.fullmatch(params.regex, call.text)
    if params.choices:
        assert (call.text in params.choices, call.finish_reason) == (True, "stop")


@pytest.fixture(scope="module")
def engine(model_folder):
    return SteppedEngine(model_folder)


@pytest.mark.parametrize("seed", range(3))
def test_a_mixed_batch_follows_the_definitions(engine, model, seed):
    for call in run(engine, seed):
        check(model, call)


@pytest.mark.parametrize(
    "options",
    [{"runner": "native"}, {"overlap": True}, {"overlap": True, "kv_cache_tokens": 60}],
    ids=["native", "overlap", "preempted"],
)
def test_no_way_of_running_changes_a_sample(engine, model, model_folder, options):
    other = SteppedEngine(model_folder, **options)
    for call, plain in zip(run(other, 3), run(engine, 3), strict=True):
        assert (call.token_ids, call.text) == (plain.token_ids, plain.text)
        check(model, call)
    assert bool(other.scheduler.preemptions) == ("kv_cache_tokens" in options)


def test_through_an_adapter(engine, model):
    load(engine, "tuned", tuned := lora_model(model, 1))
    for call in run(engine, 4, adapter="tuned"):
        check(tuned, call)


def test_a_resumed_sample_goes_on_as_it_would_have(engine):
    for fields, whole in zip(requests(5), run(engine, 5), strict=True):
        cut = len(whole.token_ids) // 2
        resume = (Resumption(0, tuple(whole.token_ids[:cut])),)
        rest = engine.generate(whole.prompt, resume=resume, **fields)
        assert (rest.token_ids, rest.text) == (whole.token_ids[cut:], whole.text)
        assert rest.logprobs == pytest.approx(whole.logprobs[cut:], abs=2e-4)


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_whether_right_wrong_or_forced_change_no_sample(model, model_folder, overlap):
    engine, rng = SteppedEngine(model_folder, overlap), random.Random(0)
    for seed in range(3):
        wanted, fields = run(engine, seed), requests(seed)
        calls = [engine.start(w.prompt, **each) for w, each in zip(wanted, fields, strict=True)]
        while engine.step():
            for call, plain in zip(calls, wanted, strict=True):
                (job,) = call.jobs
                ahead = plain.token_ids[len(job.token_ids) - 3 :]
                wrong = rng.choices([A, B, C, SPACE, START, END_OF_TURN, 299], k=2)
                job.propose(rng.choice([ahead[: rng.randrange(5)], job.forced_tokens()]) + wrong)
        assert max(len(piece.token_ids) for call in calls for piece in call.results) > 3
        for call, plain in zip(calls, wanted, strict=True):
            assert call.token_ids == plain.token_ids
            check(model, call)


def test_a_grammar_names_the_tokens_that_it_forces(engine):
    call = engine.start([5], regex="[xy]: the end[.!]", stream=True)
    engine.step()
    assert TOKENIZER.decode(call.jobs[0].forced_tokens()) == ": the end"
    engine.finish()


def test_min_tokens_holds_back_stop_strings_and_stop_tokens(engine):
    call = engine.generate([5], allowed_token_ids=(A,), stop=("aa",), min_tokens=5)
    assert (len(call.token_ids), call.text, call.finish_reason) == (6, "aaaa", "stop")
    call = engine.generate([5], logit_bias=((B, 100.0),), stop_token_ids=(B,), min_tokens=5)
    assert call.token_ids.index(B) == 5
    eager = {"logit_bias": ((END_OF_TURN, 100.0),), "ignore_eos": True}
    assert engine.generate([5], regex="c+", min_tokens=5, **eager).text == "ccccc"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "abca"),
        ({"skip_special_tokens": False}, "a<|im_start|>bca"),
        (
            {"skip_special_tokens": False, "include_stop_str_in_output": True},
            "a<|im_start|>bca<|im_end|>",
        ),
        ({"stop": ("bc",), "include_stop_str_in_output": True}, "abc"),
        ({"stop": ("<|im_start|>",), "include_stop_str_in_output": True}, "a<|im_start|>"),
        ({"stop": ("<|im_start|>b",), "skip_special_tokens": False}, "a"),
    ],
)
def test_what_the_text_keeps(engine, options, text):
    script = ((A, START, B, C, A, END_OF_TURN),)
    assert engine.generate([5], script=script, ignore_eos=False, **options).text == text


def test_masks_that_leave_no_token_fail_their_call_alone(engine):
    stuck = engine.start([5], regex="ac[0-9]", allowed_token_ids=(A, C))
    other = engine.generate([5], regex="ac[0-9]")
    assert isinstance(stuck.results[-1], InvalidRequestError)
    assert "No token is allowed" in str(stuck.results[-1])
    assert (other.text[:2], engine.scheduler.cache.used) == ("ac", 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"allowed_token_ids": (VOCAB_SIZE,)}, "allowed_token_ids"),
        ({"logit_bias": ((VOCAB_SIZE, 1.0),)}, "logit_bias"),
        ({"allowed_token_ids": (A,), "bad_words": ("a",)}, "rules out all"),
        ({"min_tokens": 600}, "room for only 511"),
    ],
)
def test_what_the_model_cannot_do_is_refused(engine, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        engine.start([5], **options)
