"""The benchmark's arithmetic. A rehearsal of `make gpu-check` runs the rest."""

import pytest
import torch

from benchmarks.gpu import ours, peers
from benchmarks.gpu.job import Job


@pytest.mark.parametrize(("shape", "billions"), [("0.6B", 0.596), ("8B", 8.191)])
def test_the_limit_counts_each_weight_and_each_shared_token_once_a_step(shape, billions):
    job = Job(shape, "", "cuda", [8192])
    model = ours._random_model(job, "meta")
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=1e-3)
    weights = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))
    token = sum(2 * 2 * layer.self_attn.k_proj.out_features for layer in model.model.layers)
    steps = sum(weights + token * (32 * 7680 + 256 * own) for own in range(512))
    assert job.bytes_read(8192) == pytest.approx(steps, rel=1e-3)


def test_a_peer_that_runs_out_of_memory_gets_smaller_batches():
    def sample(prompts, tokens):
        if len(prompts) * (len(prompts[0]) + tokens) > 300_000:
            raise torch.OutOfMemoryError
        return len(prompts) * tokens

    figures = []
    job = Job("tiny", "", "cpu", [1024, 8192])
    peers._measure("peer", sample, job, lambda *figure: figures.append(figure))
    assert [(f[1], f[3]) for f in figures] == [(1024, ""), (8192, "batches of 32")]
