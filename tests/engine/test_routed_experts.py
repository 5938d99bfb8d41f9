"""The experts that a sample reports are those that the model's own forward pass chooses."""

import pytest
import torch

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import Resumption
from tests.families.manual import run_page
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_moe

PROMPT = list(range(10, 40))
ROUTED = {"return_routed_experts": True, "max_tokens": 12}


@pytest.fixture(scope="module")
def moe():
    return tiny_moe()


@pytest.fixture(scope="module", params=[None, "native"], ids=["flat", "native"])
def small(request, moe, tmp_path_factory):
    folder = save_checkpoint(moe, tmp_path_factory.mktemp("moe"))
    engine = SteppedEngine(folder, runner=request.param, kv_cache_tokens=100, max_step_tokens=16)
    assert engine.parts.runner == (request.param or "flat")
    return engine


def own_experts(model, token_ids):
    with torch.no_grad():
        layers = model(torch.tensor([token_ids]), output_router_logits=True).router_logits
    return [tuple(map(tuple, row)) for row in torch.stack(layers, 1).topk(2).indices.tolist()]


def check(model, call):
    assert call.routed_experts == own_experts(model, call.prompt + call.token_ids[:-1])
    right = oracle_logprobs(model, call.prompt, call.token_ids)
    assert call.logprobs == pytest.approx(right, abs=1e-4)


def test_experts_cover_a_prompt_that_was_cached_with_or_without_them(small, moe):
    assert not small.generate(PROMPT, max_tokens=2).routed_experts
    check(moe, small.generate(PROMPT, **ROUTED))
    calls = [small.start(PROMPT, seed=seed, stream=bool(seed), **ROUTED) for seed in range(2)]
    small.finish()
    assert calls[1].cached_prompt_tokens >= len(PROMPT) - 1
    for call in calls:
        check(moe, call)


def test_a_preempted_sample_reports_each_position_once(small, moe):
    before = small.scheduler.preemptions
    calls = [small.start([i, *PROMPT[:20]], seed=i, stream=True, **ROUTED) for i in range(4)]
    small.finish()
    assert small.scheduler.preemptions > before
    for call in calls:
        check(moe, call)


def test_a_resumed_sample_goes_on_from_the_experts_that_were_sent(small):
    whole = small.generate(PROMPT, seed=3, **ROUTED)
    resume = (Resumption(0, tuple(whole.token_ids[:5])),)
    rest = small.generate(PROMPT, seed=3, resume=resume, **ROUTED)
    assert rest.routed_experts == whole.routed_experts[len(PROMPT) + 4 :]


def test_a_dense_model_refuses_to_report_experts(engine):
    with pytest.raises(InvalidRequestError, match="no mixture-of-experts"):
        engine.start(PROMPT, **ROUTED)


def test_the_manuals_example_runs(moe, tmp_path):
    names = run_page("models.md", save_checkpoint(moe, tmp_path))
    assert {len(layers) for layers in names["experts"]} == {moe.config.num_hidden_layers}
