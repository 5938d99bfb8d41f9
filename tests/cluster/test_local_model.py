"""The tuned kernels on shards, for each kind of exchange that transformers' plans have."""

import pytest
import torch

from rollout_grpc.cluster.tensor_parallel.adapters import AdapterCutter
from rollout_grpc.cluster.tensor_parallel.joining import load_options
from rollout_grpc.cluster.tensor_parallel.local_model import local_model
from rollout_grpc.model.loading import Checkpoint
from rollout_grpc.model.lora import Lora, LoraFactors
from rollout_grpc.runners.interface import Context
from rollout_grpc.runners.selection.select import RunnerConfig, select_runner
from rollout_grpc.scheduling.plan import Span
from tests.support.models import save_checkpoint, tiny_model

TOKENS = list(range(10, 30))
CONFIG = RunnerConfig(
    runner="flat",
    context=64,
    max_sequences=4,
    max_step_tokens=64,
    portable=False,
    deterministic=False,
)


@torch.no_grad()
def adapted_logits(folder, dtype, factors):
    checkpoint = Checkpoint(folder, trust_remote_code=False)
    model = checkpoint.load_model(dtype, torch.device("cpu"), **load_options(2, checkpoint.config))
    served = local_model(model)
    runner = select_runner(served, None, CONFIG, lambda _: None).runner
    lora = AdapterCutter(model, served, runner).cut(Lora(factors))
    runner.allocate(len(TOKENS))
    logits = runner.forward([Span.of(TOKENS, range(len(TOKENS)))], [Context(TOKENS, lora)])
    return served is not model, runner.capabilities.summary, logits.tolist()


@pytest.mark.parametrize(
    ("family", "dtype", "fused", "settings"),
    [
        ("phi3", torch.float32, "fused norms", {}),  # It gathers outputs, and splits inputs.
        ("olmo2", torch.float32, "fused MLPs", {}),  # It normalises over all heads.
        ("gemma3_text", torch.float32, "fused attention, MLPs", {}),
        ("gpt_oss", torch.float32, "C attention", {"num_local_experts": 4}),
        ("qwen3", torch.bfloat16, "fused attention, MLPs", {}),
    ],
)
def test_shards_with_an_adapter_give_the_merged_models_logits(
    family, dtype, fused, settings, two_ranks, tmp_path
):
    model = tiny_model(family, **settings).to(dtype)
    folder, factors = save_checkpoint(model, tmp_path), {}
    for name, layer in model.model.named_modules(prefix="model"):
        if type(layer) is torch.nn.Linear:
            a, b = torch.randn(2, layer.in_features) / 4, torch.randn(layer.out_features, 2) / 4
            factors[name] = LoraFactors(a.to(dtype), b.to(dtype), 0.5)
            layer.weight.data += 0.5 * b @ a
    right = model(torch.tensor([TOKENS])).logits[0].float()

    first, second = two_ranks.run(adapted_logits, folder, dtype, factors)
    assert first == second
    is_local, summary, logits = first
    assert (is_local, fused in summary) == (True, True), summary
    logits = torch.tensor(logits)
    error = (logits - right[-len(logits) :]).norm() / logits.norm()
    assert error < (1e-4 if dtype is torch.float32 else 0.1)
