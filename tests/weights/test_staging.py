import contextlib
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import xxhash

from rollout_grpc.core.deltas import encode_delta
from rollout_grpc.core.errors import CorruptUpdateError, InvalidRequestError, PreconditionError
from rollout_grpc.core.weights import Batch, Chunk, DType, TensorSpec
from rollout_grpc.weights.staging import Staging
from rollout_grpc.weights.store import WeightStore
from rollout_grpc.weights.tensors import bytes_of
from tests.support.models import tiny_model
from tests.support.weights import batch_of, holds, snapshot

NORM = "model.norm.weight"
NEW = snapshot(tiny_model(seed=1))


def stage(store, batch, partial=False):
    staging = Staging(store, partial=partial)
    staging.declare(batch.tensors)
    staging.write(batch.chunks)
    staging.finish()
    return staging.swap


@pytest.mark.parametrize("served", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sent", [torch.float32, torch.bfloat16, torch.float16])
def test_interleaved_chunks_that_split_values_arrive_right_and_only_at_the_swap(served, sent):
    model = tiny_model().to(served)
    old, new = snapshot(model), {name: tensor.to(sent) for name, tensor in NEW.items()}
    batch = batch_of(new, chunk_bytes=1001)
    order = sorted(batch.chunks, key=lambda chunk: (chunk.offset, -chunk.tensor))
    swap = stage(WeightStore(model), replace(batch, chunks=tuple(order)))
    assert holds(model, old)
    swap()
    assert holds(model, new)


def test_any_damage_to_the_chunks_is_refused():
    model = tiny_model()
    store, old, batch = WeightStore(model), snapshot(model), batch_of(NEW)
    generator = random.Random(0)
    for _ in range(200):
        chunks = list(batch.chunks)
        at = generator.randrange(len(chunks))
        chunk = chunks[at]
        flipped = bytearray(chunk.data)
        flipped[generator.randrange(len(flipped))] ^= 1 << generator.randrange(8)
        chunks[at : at + 1] = generator.choice(
            [
                [],
                [chunk, chunk],
                [replace(chunk, data=memoryview(flipped))],
                [replace(chunk, data=chunk.data[:-1], checksum=None)],
                [replace(chunk, data=memoryview(flipped + b"1234"), checksum=None)],
                [replace(chunk, offset=chunk.offset + generator.choice([1, 4, 2**63]))],
                [replace(chunk, tensor=generator.choice([chunk.tensor + 1, 2**32 - 1]))],
                [replace(chunk, delta_span=len(chunk.data))],
            ]
        )
        with pytest.raises((CorruptUpdateError, InvalidRequestError)):
            stage(store, replace(batch, chunks=tuple(chunks)))
    assert holds(model, old)


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ({}, "no tensors"),
        ({NORM: NEW[NORM]}, "lacks 19 of the served tensors: 'model.embed_tokens.weight'"),
        (NEW | {NORM: torch.ones(6, 8)}, rf"'{NORM}' has shape \[6, 8\], but .* \[48\]"),
        (NEW | {NORM: torch.ones(48).long()}, f"'{NORM}' is int64, but .* float16"),
        (NEW | {NORM: torch.full([48], torch.nan)}, f"'{NORM}' is not finite"),
        (NEW | {NORM: torch.full([48], 1e6)}, f"'{NORM}' is not finite.* 65504"),
        (NEW | {f"module.{NORM}": NEW[NORM]}, "declared twice"),
        (NEW | {"lm_head.weight": -NEW["lm_head.weight"]}, "'lm_head.weight' differ, but .* ties"),
        (NEW | {"model.nrom.weight": NEW[NORM]}, rf"'model.nrom.weight' \(nearest: '{NORM}'\)"),
    ],
)
def test_an_unsound_update_is_refused_with_its_reason(tensors, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        stage(WeightStore(tiny_model().half()), batch_of(tensors))


def test_a_delta_needs_its_own_base_and_dtype_and_stays_finite():
    model = tiny_model().bfloat16()
    store = WeightStore(model)

    def delta(word=b"\x80\x3f", gap=b"\x05", span=96, **changes):
        spec = replace(TensorSpec(NORM, DType.BFLOAT16, (48,), store.digest(NORM)), **changes)
        chunk = Chunk(0, 0, memoryview(b"\x01\0\0\0" + word + gap), delta_span=span)
        return stage(store, Batch((spec,), (chunk,)), partial=True)

    for error, reason, changes in [
        (PreconditionError, "digest", {"base_digest": "0" * 32}),
        (InvalidRequestError, "served dtype", {"dtype": DType.FLOAT16}),
        (InvalidRequestError, "not finite", {"word": b"\xc0\x7f"}),
        (InvalidRequestError, "splits", {"span": 95}),
        (InvalidRequestError, "ends at byte", {"span": 2**60}),
        (CorruptUpdateError, f"'{NORM}'.* word 49 of 48", {"gap": b"\x30"}),
    ]:
        with pytest.raises(error, match=reason):
            delta(**changes)
    expected = snapshot(model)
    expected[NORM][5] = 1
    delta()()
    assert holds(model, expected)


def test_a_small_delta_cannot_stand_for_a_large_allocation():
    store = WeightStore(torch.nn.Embedding(5 << 20, 1, _weight=torch.zeros(5 << 20, 1)))
    spec = TensorSpec("weight", DType.FLOAT32, (5 << 20, 1), store.digest("weight"))
    for error, reason, code, span in [
        (InvalidRequestError, "20,971,520 bytes, but one may stand for 16,777,216", b"", 20 << 20),
        (CorruptUpdateError, "1,000 gaps for 2 words", b"\xff" * 1000, 4),
    ]:
        with pytest.raises(error, match=reason):
            stage(store, Batch((spec,), (Chunk(0, 0, memoryview(bytes(4) + code), None, span),)))


def test_any_mix_of_bytes_and_deltas_gives_the_new_values_or_an_error():
    generator = np.random.default_rng(0)
    layer = torch.nn.Embedding(600, 1).bfloat16().requires_grad_(False)
    store, refused = WeightStore(layer), 0
    for _ in range(300):
        old = layer.weight.clone()
        new = old + torch.from_numpy(generator.random((600, 1)) < generator.choice([0, 0.02, 0.9]))
        before, after = (bytes_of(tensor).view(np.uint16) for tensor in (old, new))
        cuts = [0, *sorted(generator.integers(600, size=3).tolist()), 600]
        chunks, damaged = [], False
        for start, end in itertools.pairwise(cuts):
            code = encode_delta(before[start:end], after[start:end])
            data = bytearray(code or after[start:end].tobytes())
            checksum = xxhash.xxh3_64_intdigest(data)
            if data and generator.random() < 0.1:
                data[generator.integers(len(data))] ^= 1 << generator.integers(8)
                damaged = True
            span = 2 * (end - start) if code else 0
            chunks.append(Chunk(0, 2 * start, memoryview(data), checksum, span))
        spec = TensorSpec("weight", DType.BFLOAT16, (600, 1), store.digest("weight"))
        with pytest.raises(CorruptUpdateError) if damaged else contextlib.nullcontext():
            stage(store, Batch((spec,), tuple(chunks)))()
        assert layer.weight.equal(old if damaged else new)
        refused += damaged
    assert 50 < refused < 250
