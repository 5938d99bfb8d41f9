"""The C kernels and the portable operators, against the definitions in float64."""

import random
from functools import partial

import pytest
import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from rollout_grpc.ops.attention import AttentionOptions
from rollout_grpc.ops.batch import NO_SLOT, FlatBatch
from rollout_grpc.ops.cpu.attention import KernelAttention
from rollout_grpc.ops.cpu.build import load_kernels
from rollout_grpc.ops.cpu.experts import GroupedExperts
from rollout_grpc.ops.cpu.halves import Halves
from rollout_grpc.ops.cpu.linear import describe_linear, kernel_linear, multiply
from rollout_grpc.ops.cpu.matmul import torch_matmuls
from rollout_grpc.ops.cpu.modules import Kernels
from rollout_grpc.ops.kv_cache import KVCache, LayerShape
from rollout_grpc.ops.parts import gate_of
from rollout_grpc.ops.portable.attention import PortableAttention
from rollout_grpc.scheduling.plan import Span

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 4e-2}
# A machine with AVX-512 can also run the builds for 8 and 4 lanes.
NARROWER = {"AVX512": ["haswell", "x86-64"], "AVX2": ["x86-64"]}
TARGETS = ["native", *NARROWER.get(torch.backends.cpu.get_cpu_capability(), [])]

each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@each_dtype
@pytest.mark.parametrize("target", TARGETS)
def test_products_are_right_and_the_same_bits_in_any_batch(target, dtype, threads):
    rng, _ = random.Random(0), torch.manual_seed(0)
    native = partial(kernel_linear, load_kernels(dtype, target), dtype)
    for case in range(30):
        rows, inputs = (200, 1100) if case == 0 else (rng.randint(1, 40), rng.randint(1, 130))
        x = torch.randn(rows, inputs).to(dtype)
        weight = (torch.randn(rng.randint(1, 50), inputs) / inputs**0.5).to(dtype)
        bias = torch.randn(len(weight)).to(dtype) if case % 2 else None
        right = x.double() @ weight.double().T + (0 if bias is None else bias.double())
        threads(1)
        for matmul in (native, *torch_matmuls(dtype).values()):
            assert (matmul(x, weight, bias) - right).abs().max() < TOLERANCE[dtype]
        alone = torch.cat([native(row[None], weight, bias) for row in x])
        threads(3)
        assert native(x, weight, bias).equal(alone)


@pytest.mark.parametrize("target", TARGETS)
def test_weights_that_are_read_in_sixteen_bits_give_the_same_bits(target):
    rng, _, kernels = random.Random(2), torch.manual_seed(2), load_kernels(torch.float32, target)
    for rows in range(1, 10):
        x = torch.randn(rows, rng.randint(1, 130))
        halves = torch.randn(rng.randint(1, 50), x.shape[1]).bfloat16()
        unread = torch.zeros(halves.shape)
        layer = describe_linear(unread, None)
        layer.halves = halves.data_ptr()
        right = kernel_linear(kernels, torch.float32, x, halves.float(), None)
        assert multiply(kernels, layer, x, torch.float32).equal(right)


def attend_by_definition(query, keys, values, options):
    """One token's heads, over the keys and values of its context."""
    group, start = len(query) // keys.shape[1], -(options.window or 0)
    keys, values = (t[start:].double().repeat_interleave(group, 1) for t in (keys, values))
    scores = torch.einsum("hd,thd->ht", query.double(), keys) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.double()[:, None]], dim=1)
    return torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(keys)], values)


def random_spans(rng):
    free = rng.sample(range(600), 600)
    stem, spans = [free.pop() for _ in range(50)], []
    for row in rng.sample(range(12), rng.randint(1, 8)):
        fresh = [free.pop() for _ in range(rng.choice([1, 1, 1, 2, 23]))]
        cached = stem[: rng.randint(0, 50)] + [free.pop() for _ in range(rng.choice([0, 11]))]
        spans.append(Span.of([0] * len(fresh), cached + fresh, row=row, start=len(cached)))
        spans[-1].writes -= rng.random() < 0.2
    return spans


@each_dtype
@pytest.mark.parametrize("target", [*TARGETS, "portable"])
def test_attention_over_scattered_and_shared_slots_is_right(target, dtype, threads):
    rng, _ = random.Random(1), torch.manual_seed(1)
    for _ in range(25):
        shape = LayerShape(rng.choice([1, 2]), rng.choice([8, 24, 64]), rng.choice([5, 32, 72]))
        heads = shape.kv_heads * rng.choice([1, 3, 4, 20])
        sinks = rng.choice([None, torch.randn(heads).to(dtype)])
        options = AttentionOptions(0.2, rng.choice([None, 1, 12]), rng.choice([None, 2.0]), sinks)
        batch, cache = FlatBatch(random_spans(rng), CPU), KVCache([shape], 600, dtype, CPU)
        cache.assign(batch)
        keys, values = (tensor.normal_() for tensor in cache.layers[0])
        query = torch.randn(batch.rows, heads, shape.key_size).to(dtype)
        key, value = (torch.randn(batch.rows, *t.shape[1:]).to(dtype) for t in (keys, values))
        right_keys, right_values, writers = keys.clone(), values.clone(), batch.writes != NO_SLOT
        right_keys[batch.writes[writers]] = key[writers]
        right_values[batch.writes[writers]] = value[writers]

        portable = target == "portable"
        attention = (
            PortableAttention() if portable else KernelAttention(load_kernels(dtype, target))
        )
        threads(rng.choice([1, 3]))
        attention.prepare(batch, cache)
        got = attention(query, key, value, options)
        threads(1)
        assert keys.equal(right_keys)
        assert values.equal(right_values)
        contexts = [s.slots[: n + 1].tolist() for s in batch.spans for n in range(s.start, s.stop)]
        for row, slots in enumerate(contexts):
            right = attend_by_definition(query[row], keys[slots], values[slots], options)
            assert (got[row] - right).abs().max() < TOLERANCE[dtype]


class ClampedExperts(MixtralExperts):
    """The limit has no effect on most inputs, so only the gate's form can show it."""

    def _apply_gate(self, both):
        gate, up = both.chunk(2, dim=-1)
        return self.act_fn(gate) * up.clamp(max=2.0)


def experts_by_definition(module, x, chosen, shares):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for row, slot in (chosen < len(module.down_proj)).nonzero().tolist():
        expert = chosen[row, slot]
        inner = module._apply_gate(module.gate_up_proj[expert].double() @ x[row].double())
        out[row] += shares[row, slot] * (module.down_proj[expert].double() @ inner)
    return out


@each_dtype
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("kind", "activation", "found"),
    [
        (MixtralExperts, "silu", "silu"),
        (MixtralExperts, "gelu_pytorch_tanh", "gelu_tanh"),
        (MixtralExperts, "relu", None),
        (ClampedExperts, "silu", None),
    ],
)
@torch.no_grad()
def test_experts_are_right_and_the_same_bits_in_any_batch(
    kind, activation, found, target, dtype, threads
):
    rng, _, library = random.Random(3), torch.manual_seed(3), load_kernels(dtype, target)
    kernels = Kernels(library, dtype, (None, None), {}, Halves(library, []))
    for case in range(8):
        rows, width, inner, count = (rng.randint(1, most) for most in (40, 70, 40, 9))
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_local_experts": count}
        config = MixtralConfig(hidden_act=activation, num_attention_heads=1, **sizes)
        module = kind(config).to(dtype)
        for weight in module.parameters():
            weight.normal_(std=weight.shape[2] ** -0.5)
        assert gate_of(module) == found
        # Every other case is one rank's part, whose rows also choose experts that it lacks.
        module._is_expert_parallel = case % 2
        x, shares = torch.randn(rows, width).to(dtype), torch.rand(rows, 3).softmax(-1)
        chosen = torch.randint(count + 2 * (case % 2), (rows, 3))
        experts = GroupedExperts(kernels, module)
        threads(3)
        together = experts(x, chosen, shares)
        error = together - experts_by_definition(module, x, chosen, shares)
        assert error.abs().max() < TOLERANCE[dtype]
        threads(1)
        alone = map(experts, x[:, None], chosen[:, None], shares[:, None])
        assert not found or torch.cat([*alone]).equal(together)
