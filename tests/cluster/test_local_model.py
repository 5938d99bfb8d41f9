"""The tuned kernels on shards, for each kind of exchange that transformers' plans have."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from rollout_grpc.cluster.tensor_parallel import collectives
from rollout_grpc.cluster.tensor_parallel.adapters import AdapterCutter
from rollout_grpc.cluster.tensor_parallel.channel import Channel
from rollout_grpc.cluster.tensor_parallel.collectives import Collectives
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


def collectives_in(folder):
    rank = dist.get_rank()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dist.broadcast_object_list(addresses := [listener.getsockname()])
        connection = socket.create_connection(addresses[0]) if rank else listener.accept()[0]
    return Collectives(folder, rank, 2, [Channel(connection)])


@torch.no_grad()
def adapted_logits(folder, dtype, factors):
    checkpoint = Checkpoint(folder, trust_remote_code=False)
    model = checkpoint.load_model(dtype, torch.device("cpu"), **load_options(2, checkpoint.config))
    served = local_model(model, collectives_in(folder))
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


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("rows", [0, 1, 50])
def test_ranks_sum_and_gather_more_than_a_slot_holds(size, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(collectives, "_SLOT_BYTES", 64)
    parts = torch.arange(size * rows * 7.0).view(size, 1, rows, 7)
    pairs = [[Channel(end) for end in socket.socketpair()] for _ in range(size - 1)]

    def run(rank):
        channels = [pairs[rank - 1][1]] if rank else [own for own, _ in pairs]
        ranks = Collectives(str(tmp_path), rank, size, channels)
        return ranks.gather(parts[rank]), ranks.sum(parts[rank].clone())

    with ThreadPoolExecutor(size) as pool:
        for whole, total in pool.map(run, range(size)):
            assert whole.equal(torch.cat(tuple(parts), -1))
            assert total.equal(parts.sum(0))
