"""The Triton sampler gives what the portable one gives, with one upload and no wait."""

import math
import random
from collections import Counter
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.model.devices import marker
from rollout_grpc.sampling import cuda, kernels
from rollout_grpc.sampling.cuda import CudaSampler
from rollout_grpc.sampling.processors import RepetitionPenalty, Script
from rollout_grpc.sampling.sampler import SampleSettings, Sampling
from rollout_grpc.sampling.selection import select_sampler
from tests.cuda.builds import building_for
from tests.sampling import test_options
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logits
from tests.support.sampling import Request, definition, sample, uniforms
from tests.support.simulated_gpu import GPU, simulated_gpu

# Two programs of `summarise`, and a last block, tile and word of bits that are not full.
VOCAB = 4501
MIXED = [
    {},
    {"temperature": 0},
    {"temperature": 0.6, "repetition_penalty": 1.5},
    {"temperature": 0, "repetition_penalty": 0.7, "top_k": 3},
    {"top_k": 1},
    {"top_k": 12, "top_p": 0.8, "temperature": 2},
    {"top_k": 12, "min_p": 0.6},
    {"top_k": 300, "temperature": 2, "min_p": 0.05},
    {"top_k": 10**6},
    {"top_p": 0.3},
    {"top_p": 0.6, "temperature": 3},
    {"top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2},
    {"min_p": 1},
]


@pytest.fixture
def gpu():
    """For one test at a time, since no kernel can be built while a GPU is simulated."""
    with nullcontext() if torch.cuda.is_available() else simulated_gpu() as gpu:
        yield gpu


def requests_for(options, seed=0):
    rng = random.Random(seed)
    return [
        Request(
            SamplingParams(**fields),
            uniforms([(seed, row, 0)])[0],
            rng.choices(range(VOCAB), k=2000),
            (0, 8, 3)[row % 3],
            row % 4 != 1,
        )
        for row, fields in enumerate(options)
    ]


def random_logits(rows, vocab_size=VOCAB):
    return 2 * torch.randn(rows, vocab_size, generator=torch.manual_seed(0))


def finished(sampler, logits, *rest):
    sampling = sampler(logits.to(GPU, copy=True), *rest)
    marker(GPU)()
    return sampling


def on_gpu(logits, requests):
    return sample(logits, requests, partial(finished, CudaSampler(len(logits))))


def assert_close(got, right):
    assert got.logprob == pytest.approx(right.logprob, abs=1e-5)
    assert got.top_logprobs == pytest.approx(right.top_logprobs, rel=1e-6, abs=1e-5)


def test_a_mixed_batch_gets_the_portable_samples_and_a_row_ignores_its_neighbours(gpu):
    logits, requests = random_logits(len(MIXED)), requests_for(MIXED)
    logits[::2, 200:800] = -math.inf
    tokens = on_gpu(logits, requests)
    for got, right in zip(tokens, sample(logits.clone(), requests), strict=True):
        assert (got.token_id, got.top_ids, got.mask) == (right.token_id, right.top_ids, right.mask)
        assert_close(got, right)
        if got.token_id in got.top_ids:
            assert got.logprob == got.top_logprobs[got.top_ids.index(got.token_id)]
    assert max(len(token.mask) for token in tokens) > 1024
    for rows in ([5], [9, 2, 0]):
        assert on_gpu(logits[rows], [requests[r] for r in rows]) == [tokens[r] for r in rows]


def test_tokens_that_tie_with_the_last_survivor_survive(gpu):
    options = [{"top_k": 6}, {"top_p": 0.5}, {"top_p": 0.9}, {"top_k": 2}, {"temperature": 0}]
    requests = [r._replace(history=[], return_mask=True) for r in requests_for(options)]
    logits = random_logits(len(options), 700).round().bfloat16()
    logits[3:] = 0  # All survive, which an empty mask stands for.
    tokens = on_gpu(logits, requests)
    for row, got, right in zip(logits, tokens, sample(logits.clone(), requests), strict=True):
        assert sorted(got.mask) == sorted(right.mask)
        assert row[got.token_id] == row[right.token_id]  # torch leaves the order of ties open.
        assert_close(got, right)
    assert len(tokens[0].mask) > 6
    assert tokens[4].token_id == 0


def test_extreme_parameters_get_the_portable_samples(gpu):
    options = [
        {"temperature": 1e-300, "top_k": 4},
        {"temperature": 1e300},
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300},
        {"top_p": 1e-300},
    ]
    logits, requests = random_logits(len(options)), requests_for(options)
    for got, right in zip(on_gpu(logits, requests), sample(logits, requests), strict=True):
        assert (got.token_id, got.mask) == (right.token_id, right.mask)
        assert_close(got, right)


def test_the_extreme_uniforms_never_pick_an_impossible_token(gpu):
    logits = torch.full((4, 1000), -math.inf)
    logits[:, [300, 301, 700, 900]] = torch.tensor([0.0, 0, 0, -500])
    requests = [Request(SamplingParams(top_k=k), (u, u)) for k in (0, 9) for u in (0.0, 1 - 2**-24)]
    assert [token.token_id for token in on_gpu(logits, requests)] == [300, 700, 300, 700]


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_row_that_is_no_distribution_gets_nan_and_a_token_that_exists(gpu):
    options = [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.5}] * 4 + [{}]
    logits = random_logits(len(options))
    logits[:3, 9], logits[3:6, -1] = math.nan, math.inf
    logits[6:9], logits[9:12] = -math.inf, math.nan
    tokens = on_gpu(logits, requests_for(options))
    assert [math.isnan(token.logprob) for token in tokens] == [True] * 12 + [False]
    assert all(0 <= token.token_id < VOCAB for token in tokens)


def test_the_penalty_follows_samples_that_leave_return_and_repeat_a_step(gpu):
    """Three samples share two rows of bits. Every seen token shows in the top logprobs."""
    params, sampler = SamplingParams(repetition_penalty=2), CudaSampler(2)
    samples = [SampleSettings(params, [RepetitionPenalty(2, [31 + i])], 70) for i in range(3)]
    logits, numbers = random_logits(2, 70), np.full((2, 2), 0.5, np.float32)
    unseen = iter(range(69, 0, -3))
    steps = [((0, 1), 1), ((1, 0), 0), ((0, 1), 1), ((2, 0), 1), ((1, 2), 2), ((2, 1), 1)]
    for batch, new_tokens in steps:
        settings = [samples[index] for index in batch]
        got = finished(sampler, logits, settings, numbers).read()
        right = Sampling(logits.clone(), settings, numbers).read()
        for row, each in enumerate(settings):
            assert got.tops[row].logprobs == pytest.approx(right.tops[row].logprobs, abs=1e-5)
            for _ in range(new_tokens):
                each.processors[0].advance(next(unseen))


def test_a_launch_is_one_upload_of_a_fixed_size_and_no_wait(simulated, monkeypatch):
    sizes, upload = [], cuda.to_device
    monkeypatch.setattr(cuda, "to_device", lambda x, to: sizes.append(x.nbytes) or upload(x, to))
    for history in (range(1), range(4000)):
        sampler, penalty = CudaSampler(3), RepetitionPenalty(1.3, history)
        settings = [
            SampleSettings(SamplingParams(temperature=0), [penalty], 2),
            SampleSettings(SamplingParams(top_k=1, top_p=0.9, min_p=0.1), (), 5, True),
            SampleSettings(SamplingParams(top_k=1), [Script([77])]),
        ]
        for _ in range(2):
            logits = random_logits(3).to(GPU)
            simulated.counts.clear()
            sampled = sampler(logits, settings, np.zeros((3, 2), np.float32)).read()
            assert (simulated.counts["uploads"], simulated.counts["waits"]) == (1, 0)
            penalty.advance(sampled.token_ids[0])
    assert sizes[:2] == sizes[2:]
    assert sizes[1] < 64 * len(settings)
    assert sampled.token_ids[2] == 77
    assert sampled.logprobs[2] == pytest.approx(random_logits(3)[2].log_softmax(0)[77].item())


def test_the_engine_samples_from_the_model_under_every_option(
    simulated, model, model_folder, monkeypatch
):
    def run(engine):
        options = [
            {"temperature": 0.7, "repetition_penalty": 1.8, "max_tokens": 6, "top_logprobs": 3},
            {"top_k": 20, "top_p": 0.8, "return_sampling_mask": True, "max_tokens": 3},
            {"stop_token_ids": tuple(range(256)), "max_tokens": 6},  # It leaves a step in flight.
            {"temperature": 0, "repetition_penalty": 1.3, "max_tokens": 4},
        ]
        calls = [engine.start([5, 6, 7 + i], seed=i, **each) for i, each in enumerate(options)]
        engine.finish()
        return calls

    portable = run(SteppedEngine(model_folder, device="cpu", portable=True))
    # The model's own tuned parts have their own tests, and are slow to check here.
    monkeypatch.setattr(
        "rollout_grpc.engine.build.select_sampler",
        lambda *args, portable: select_sampler(*args, portable=False),
    )
    engine = SteppedEngine(model_folder, overlap=True, device="cuda", portable=True)
    executor, launches = engine.engine._executor, []
    launch = executor._launch_sampling

    def counted(*args):
        before = Counter(simulated.counts)
        launch(*args)
        launches.append(simulated.counts - before)

    executor._launch_sampling = counted
    calls = run(engine)
    assert [(c["sample"], c["uploads"], c["waits"]) for c in launches] == [(1, 1, 0)] * 6
    for call, right in zip(calls, portable, strict=True):
        assert (call.token_ids, call.sampling_masks) == (right.token_ids, right.sampling_masks)
        params = call.jobs[0].request.sampling
        for at, logits in enumerate(oracle_logits(model, call.prompt, call.token_ids)):
            logprobs = definition(logits, params, call.prompt + call.token_ids[:at])
            assert call.logprobs[at] == pytest.approx(logprobs[call.token_ids[at]].item(), abs=1e-4)


def test_masks_biases_penalties_and_drafts_get_the_portable_samples(
    simulated, model, model_folder, monkeypatch
):
    monkeypatch.setattr(
        "rollout_grpc.engine.build.select_sampler",
        lambda device, vocab_size, rows, portable: CudaSampler(rows),
    )
    engine = SteppedEngine(model_folder, overlap=True, device="cuda", portable=True)
    calls = [engine.start([5, 6], **each | {"max_tokens": 9}) for each in test_options.requests(0)]
    while engine.step():
        for (job,) in (call.jobs for call in calls):
            job.propose(job.forced_tokens()[:2] or [test_options.A])
    assert simulated.counts["sample"]
    assert any(len(p.token_ids) > 1 for p in calls[-1].results)
    for call in calls:
        test_options.check(model, call)


@pytest.mark.parametrize(("capability", "vocab_size"), [(80, 50_257), (90, 151_936)])
def test_the_kernels_build_without_spills(capability, vocab_size):
    settings = [SampleSettings(SamplingParams())]
    with building_for(capability) as builds:
        CudaSampler(1)(torch.empty(1, vocab_size), settings, np.zeros((1, 2), np.float32))
    assert [(build.name, build.spilled_bytes) for build in builds] == [
        ("summarise", 0),
        ("sample", 0),
    ]
    assert max(build.shared_bytes for build in builds) <= 48 << 10


@triton.jit
def _gap_a_little_too_large(scores, peak, temperature):
    return tl.abs(peak - scores) / temperature * 1.001


@triton.jit
def _refuses(scores, peak, temperature):
    tl.static_assert(False, "no such instruction")


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [(_gap_a_little_too_large, "its logprob came to"), (_refuses, "no such instruction")],
    ids=["differs", "raises"],
)
def test_a_wrong_kernel_is_left_out_with_the_reason(simulated, wrong, reason, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "_gap", wrong)
    sampler = select_sampler(GPU, 300, 8, portable=False)
    (warning,) = caplog.messages
    assert warning.startswith("Leaving out the Triton sampler")
    assert reason in warning
    simulated.counts.clear()
    logits, requests = random_logits(len(MIXED)), requests_for(MIXED)
    got, right = sample(logits.to(GPU, copy=True), requests, sampler), sample(logits, requests)
    assert [token.token_id for token in got] == [token.token_id for token in right]
    assert not simulated.counts["sample"]
