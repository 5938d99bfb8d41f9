"""Each Triton kernel against the operator that it replaces."""

import random

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rollout_grpc.ops import parts
from rollout_grpc.ops.attention import AttentionOptions
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cuda import fused_kernels
from rollout_grpc.ops.cuda.attention import SPLIT, TritonAttention
from rollout_grpc.ops.kv_cache import KVCache, LayerShape
from rollout_grpc.ops.portable.attention import PortableAttention
from rollout_grpc.scheduling.plan import Prefix, Span

pytestmark = pytest.mark.usefixtures("gpu")
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
FLOAT32, BFLOAT16, FLOAT16 = torch.float32, torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, FLOAT16], ids=str)


def assert_close(got, expected, dtype):
    """Each vector, to one rounding."""
    errors = (got.cpu().float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert got.shape == expected.shape
    assert errors.max() < max(torch.finfo(dtype).eps, 1e-5)


class Step:
    """Sequences of `(prompt's name, its length, own earlier tokens, new tokens)`, in any slots."""

    def __init__(self, sequences, heads, shape, dtype):
        rng, _ = random.Random(0), torch.manual_seed(0)
        self.shape, self.dtype = shape, dtype
        self.slots = 1 + sum(sum(lengths) for _, *lengths in sequences)
        free, prompts, self.spans = rng.sample(range(1, self.slots), self.slots - 1), {}, []
        self.earlier = [torch.full((self.slots, shape.kv_heads, n), torch.nan) for n in shape[1:]]
        self.states = {}
        for row, (name, shared, own, new) in enumerate(sequences):
            prompt = prompts.setdefault(name, [free.pop() for _ in range(shared)])
            slots = prompt + [free.pop() for _ in range(own + new)]
            span = Span.of([0] * new, slots, row=row, start=shared + own)
            span.prefix = Prefix(str(name).encode(), shared)
            # Like a sequence that finds its last token in the prefix cache.
            span.writes -= row % 5 == 4
            self.spans.append(span)
            for cached in self.earlier:
                filled = slots[: len(slots) - span.writes]
                cached[filled] = torch.randn_like(cached[filled]).to(dtype).float()
            sizes = [(heads, shape.key_size), *((shape.kv_heads, n) for n in shape[1:])]
            self.states[row] = [torch.randn(new, *size).to(dtype) for size in sizes]

    def attend(self, options, rows=None, *, portable=False):
        """The output by sequence, and the cache."""
        device, dtype = (CPU, FLOAT32) if portable else (GPU, self.dtype)
        batch = FlatBatch([self.spans[row] for row in rows or self.states], device)
        cache = KVCache([self.shape], self.slots, dtype, device)
        for cached, earlier in zip(cache.layers[0], self.earlier, strict=True):
            cached.copy_(earlier.to(dtype))
        cache.assign(batch)
        states = zip(*(self.states[span.row] for span in batch.spans), strict=True)
        backend = (
            PortableAttention() if portable else TritonAttention(torch.cuda.get_device_capability())
        )
        backend.prepare(batch, cache)
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.to(device))
        out = backend(*(torch.cat(parts).to(device) for parts in states), options).cpu()
        by_row = zip(batch.spans, out.split(batch.counts.tolist()), strict=True)
        return {span.row: rows for span, rows in by_row}, cache.layers[0]


RAGGED = [
    *[("long", SPLIT + 9, own, 1) for own in (0, 1, SPLIT - 10, SPLIT - 9, 70)],
    *[("whole", SPLIT, own, 1) for own in (0, 3)],
    ("long", SPLIT + 9, 0, 5),
    ("short", 7, 0, 1),
    ("none", 0, 0, 1),
    ("none", 0, 0, 45),
]


@pytest.mark.parametrize(
    ("dtype", "heads", "shape", "options"),
    [
        (BFLOAT16, 6, LayerShape(2, 24, 40), {}),
        (FLOAT16, 7, LayerShape(1, 64, 64), {"window": 100, "sinks": torch.randn(7) + 3}),
        (BFLOAT16, 1, LayerShape(1, 192, 128), {"window": SPLIT + 20, "softcap": 1.5}),
        (BFLOAT16, 40, LayerShape(1, 16, 16), {"window": 1}),
        (
            FLOAT32,
            2,
            LayerShape(1, 8, 5),
            {"softcap": 3.0, "sinks": torch.tensor([9.0, -9.0])},
        ),
    ],
    ids=["grouped", "window-sinks", "wide-softcap", "many-heads", "float32"],
)
def test_attention_over_ragged_shared_and_nan_filled_slots(dtype, heads, shape, options):
    step, options = Step(RAGGED, heads, shape, dtype), AttentionOptions(0.15, **options)
    (got, cache), (right, right_cache) = step.attend(options), step.attend(options, portable=True)
    for row in right:
        assert_close(got[row], right[row], dtype)
    for cached, expected in zip(cache, right_cache, strict=True):
        torch.testing.assert_close(cached.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("window", [None, SPLIT + 50])
def test_a_decoded_row_is_the_same_bits_alone_and_in_its_group(window):
    sequences = [("prompt", 2 * SPLIT + 1, 20 * own, 1) for own in range(10)]
    step = Step(sequences, 2, LayerShape(1, 16, 16), FLOAT16)
    options = AttentionOptions(0.3, window)
    together, _ = step.attend(options)
    for row in (0, 5, 9):
        assert step.attend(options, [row])[0][row].equal(together[row])


def test_a_context_of_many_splits_is_joined():
    step = Step([("none", 0, 9 * SPLIT + 1, 1)], 1, LayerShape(1, 16, 16), FLOAT16)
    options = AttentionOptions(0.5)
    assert_close(step.attend(options)[0][0], step.attend(options, portable=True)[0][0], FLOAT16)


def test_a_group_reads_its_shared_prompt_once(simulated):
    def bytes_read(sequences):
        simulated.counts.clear()
        Step(sequences, 2, LayerShape(1, 64, 64), BFLOAT16).attend(AttentionOptions(0.1))
        return simulated.counts["bytes loaded"]

    apart = bytes_read([(row, SPLIT, 0, 1) for row in range(8)])
    assert bytes_read([("prompt", SPLIT, 0, 1)] * 8) < apart / 6


@each_dtype
@pytest.mark.parametrize("norm", [parts.RmsNorm(1e-6, 0.0, True), parts.RmsNorm(0.1, 1.0, False)])
def test_a_norm_of_rows_and_of_heads_in_a_wider_tensor(norm, dtype):
    torch.manual_seed(0)
    whole = torch.randn(1, 37, 2200).to(dtype)
    for view in (
        lambda x: x[:, :3, :2100],
        lambda x: x[0, :, 8:80],
        lambda x: x[..., 8:128].unflatten(2, (3, 40)),
        lambda x: x[..., 8:128].unflatten(2, (3, 40)).transpose(1, 2),
    ):
        weight = torch.randn(view(whole).shape[-1]).to(dtype)
        got = fused_kernels.rms_norm(view(whole.to(GPU)), weight.to(GPU), norm)
        expected = norm(view(whole), weight)
        assert_close(got, expected, dtype)
        assert dtype == FLOAT32 or (got.cpu() == expected).float().mean() > 0.99


@each_dtype
def test_rotary_embeddings(dtype):
    torch.manual_seed(0)
    states, angles = torch.randn(1, 37, 7, 24).to(dtype), torch.randn(2, 1, 37, 24).to(dtype)

    def turned(rotate, device):
        heads = states.to(device).transpose(1, 2)
        return torch.cat(rotate(heads[:, :4], heads[:, 4:6], *angles.to(device)), dim=1).cpu()

    got, expected = turned(fused_kernels.rotate, GPU), turned(apply_rotary_pos_emb, CPU)
    assert_close(got, expected, dtype)
    assert dtype == FLOAT32 or (got == expected).float().mean() > 0.99


@each_dtype
@pytest.mark.parametrize("activation", parts.ACTIVATIONS)
def test_gated_activations(activation, dtype):
    torch.manual_seed(0)
    both = (3 * torch.randn(1, 37, 2, 88)).to(dtype)
    both[0, 0, 0, :2] = torch.tensor([-3000, 3000])
    got = fused_kernels.gated(*both.to(GPU).unbind(2), activation)
    assert_close(got, parts.ACTIVATIONS[activation](both[:, :, 0]) * both[:, :, 1], dtype)
