"""Chooses the form in which each tensor travels."""

from rollout_client.weights.bases import Bases
from rollout_client.weights.batches import BatchWriter
from rollout_client.weights.reader import ChunkReader, dtype_of
from rollout_client.weights.sources import Source
from rollout_grpc.core.catalog import Catalog, check_fit
from rollout_grpc.core.weights import ServedWeights, TensorSpec


def send_tensors(
    writer: BatchWriter, source: Source, weights: ServedWeights, bases: Bases | None
) -> None:
    reader = ChunkReader()
    sent: set[str] = set()
    for name, tensor, served in source.matched(Catalog(weights)):
        own = dtype_of(tensor)
        check_fit(TensorSpec(name, own, tuple(tensor.shape)), served)
        # A tied tensor's second copy goes whole: the server only compares it with the first.
        if bases is not None and served.name not in sent:
            bases.send(writer, name, served, reader.chunks(tensor, served.dtype))
        else:
            dtype = own if own.itemsize < served.dtype.itemsize else served.dtype
            writer.declare(TensorSpec(name, dtype, served.shape))
            for chunk in reader.chunks(tensor, dtype):
                writer.write(chunk)
        sent.add(served.name)
    writer.flush()
