import math
import random

import pytest
import torch

from rollout_grpc.core.generation import SamplingParams
from tests.support.sampling import Request, definition, sample, uniforms


def random_request(rng, vocab_size):
    params = SamplingParams(
        temperature=rng.choice([0, 1e-8, 0.6, 1, 1, 3]),
        top_k=rng.choice([0, 0, -1, 1, 5, 63, 64, 1500, 10**6]),
        top_p=rng.choice([1, 1, 1e-9, 0.3, 0.8, 0.97]),
        min_p=rng.choice([0, 0, 0, 1e-4, 0.1, 1]),
        repetition_penalty=rng.choice([1, 1, 0.7, 1.5]),
    )
    history = rng.choices(range(vocab_size), k=30)
    return Request(
        params, uniforms([(rng.getrandbits(64), 0, 0)])[0], history, rng.choice([0, 8]), True
    )


@pytest.mark.parametrize("vocab_size", [50, 3001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "ties"])
def test_a_mixed_batch_follows_the_definition_and_ignores_its_neighbours(vocab_size, dtype):
    rng = random.Random(vocab_size)
    logits = (2 * torch.randn(150, vocab_size, generator=torch.manual_seed(0))).to(dtype)
    logits[::7, 3:20] = -math.inf
    requests = [random_request(rng, vocab_size) for _ in logits]
    for row, request, got in zip(logits, requests, sample(logits.clone(), requests), strict=True):
        right = definition(row, request.params, request.history)
        possible = right.isfinite().nonzero()[:, 0].tolist()
        assert got.logprob == pytest.approx(right[got.token_id].item(), abs=1e-4)
        if got.mask:
            assert sorted(got.mask) == possible
        else:
            assert len(possible) == row.isfinite().sum()
        best = right.topk(min(request.top_logprobs, len(possible))).values.tolist()
        assert got.top_logprobs == pytest.approx(best, rel=1e-3, abs=1e-4)
        if request.params.temperature == 0:
            assert right[got.token_id] == right.max()
        assert sample(row[None].clone(), [request]) == [got]


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.6}, {"top_k": 300, "top_p": 0.95}])
def test_tokens_are_drawn_as_often_as_their_logprobs_say(fields):
    params, count = SamplingParams(**fields), 20_000
    logits = torch.randn(600, generator=torch.manual_seed(1))
    requests = [Request(params, u) for u in uniforms((9, i % 100, i // 100) for i in range(count))]
    drawn = torch.tensor([d.token_id for d in sample(logits.repeat(count, 1), requests)])
    observed, expected = drawn.bincount(minlength=600), count * definition(logits, params, []).exp()
    assert not observed[expected == 0].any()
    cells = expected > 5
    chi_squared = ((observed - expected)[cells] ** 2 / expected[cells]).sum()
    assert chi_squared < cells.sum() + 4 * (2 * cells.sum()).sqrt()


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_the_extreme_uniforms_never_pick_an_impossible_token(uniform):
    logits = torch.full((1, 1000), -math.inf)
    logits[0, [300, 301, 700]] = 0
    (got,) = sample(logits, [Request(SamplingParams(), (uniform, uniform))])
    assert got.token_id == (700 if uniform else 300)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300},
        {"top_p": 1e-300},
        {"min_p": 1e-300},
    ],
)
def test_extreme_parameters_give_a_finite_logprob(fields):
    logits = torch.randn(1, 100, generator=torch.manual_seed(2))
    (got,) = sample(logits, [Request(SamplingParams(**fields), (0.5, 0.5), range(50))])
    assert -math.inf < got.logprob <= 0


def test_sorting_the_whole_vocabulary_gives_the_tokens_that_shortlists_give():
    rng, logits = random.Random(3), torch.randn(150, 3001, generator=torch.manual_seed(3))
    requests = [random_request(rng, 3001) for _ in logits]
    quick, whole = (sample(logits.clone(), requests, shortlists=on) for on in (True, False))
    assert [(t.token_id, {*t.mask}) for t in quick] == [(t.token_id, {*t.mask}) for t in whole]
    assert [t.logprob for t in quick] == pytest.approx([t.logprob for t in whole], abs=1e-5)


@pytest.mark.parametrize("shortlists", [True, False])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_no_distribution_gets_nan_and_a_token_that_exists(bad, shortlists):
    rng, logits = random.Random(4), torch.randn(60, 1500, generator=torch.manual_seed(4))
    logits[::2, slice(None) if bad < 0 else 9] = bad
    tokens = sample(logits, [random_request(rng, 1500) for _ in logits], shortlists=shortlists)
    assert [math.isnan(token.logprob) for token in tokens] == [True, False] * 30
    assert all(0 <= token.token_id < 1500 for token in tokens)


def test_the_uniforms_are_those_of_the_first_release():
    assert (uniforms([(1, 2, 3), (2**64 - 1, 0, 70_000)]) * 2**24).tolist() == [
        [13686378, 159521],
        [12337379, 12830061],
    ]
