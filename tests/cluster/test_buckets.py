import copy
import random
from dataclasses import replace

from rollout_grpc.cluster.replicas import buckets
from rollout_grpc.core.weights import Batch, Chunk, DType, TensorSpec


def test_batches_come_out_as_they_went_in(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 20_000)
    rng, packer, sent, stored = random.Random(0), buckets.BucketPacker(copy.deepcopy), [], []
    for number in range(200):
        sizes = rng.choices([0, 1, 700, 5000, 30_000], [5, 5, 5, 5, 1], k=rng.randrange(4))
        chunks = [Chunk(number, n, memoryview(rng.randbytes(n)), number, n % 7) for n in sizes]
        specs = (TensorSpec(f"t{number}", DType.FLOAT32, (1,)),) * rng.randrange(2)
        sent.append(Batch(specs, tuple(chunks)))
        lent = [replace(chunk, data=memoryview(bytearray(chunk.data))) for chunk in chunks]
        stored += packer.add(Batch(specs, tuple(lent)))
        for chunk in lent:  # A sender uses its memory again at once.
            chunk.data[:] = bytes(len(chunk.data))
    stored += packer.flush()

    assert [batch for bucket in stored for batch in bucket.open()] == sent
    assert len(stored) < len(sent) / 2
    assert all(len(p.data) <= buckets.BUCKET_BYTES or len(p.batches) == 1 for p in stored)
    assert packer.flush() == []


def test_empty_batches_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 20_000)
    packer = buckets.BucketPacker(copy.deepcopy)
    assert any(packer.add(Batch()) for _ in range(100))
