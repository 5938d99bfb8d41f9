"""At a real vocabulary's size and on several threads, a row's result ignores its neighbours."""

import pytest
import torch

from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.sampling.logits import row_sums
from rollout_grpc.sampling.scoring import Targets
from tests.support.sampling import Request, sample, score, uniforms


@pytest.fixture
def logits():
    """Rounded, so that there are ties."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield (2.5 * torch.randn(24, 49_152, generator=torch.Generator().manual_seed(0))).bfloat16()
    torch.set_num_threads(before)


def test_sums(logits):
    weights = logits.float().exp()
    assert row_sums(weights).equal(torch.cat([row_sums(row[None]) for row in weights]))


@pytest.mark.parametrize("top_p", [1, 0.95])
def test_samples(logits, top_p):
    requests = [
        Request(SamplingParams(top_p=top_p), uniforms([(row, 0, 0)])[0], [], 5 if row else 500)
        for row in range(len(logits))
    ]
    alone = [sample(row[None], [request])[0] for row, request in zip(logits, requests, strict=True)]
    assert sample(logits, requests) == alone


def test_scores(logits):
    logits[3, 7] = torch.nan
    targets = [Targets([row], row % 3 * 20, 1 + row % 2) for row in range(len(logits))]
    alone = [score(row[None], [target])[0] for row, target in zip(logits, targets, strict=True)]
    assert score(logits, targets) == alone
    assert [row for row, positions in enumerate(alone) if positions is None] == [3]
