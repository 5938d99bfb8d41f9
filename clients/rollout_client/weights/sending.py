"""Chooses the form in which each tensor travels."""

from rollout_client.weights.bases import Bases
from rollout_client.weights.batches import BatchWriter
from rollout_client.weights.reader import ChunkReader
from rollout_client.weights.sources import Source
from rollout_client.weights.tensors import Tensor, dtype_of
from rollout_grpc.core.adapters import split_factor_name
from rollout_grpc.core.catalog import Catalog, check_fit
from rollout_grpc.core.weights import DType, TensorSpec


def send_tensors(
    writer: BatchWriter, source: Source, catalog: Catalog, bases: Bases | None
) -> None:
    reader = ChunkReader()
    sent: set[str] = set()
    for name, tensor, served in source.matched(catalog):
        own = dtype_of(tensor)
        check_fit(TensorSpec(name, own, tuple(tensor.shape)), served)
        # A tied tensor's second copy goes whole: the server only compares it with the first.
        if bases is not None and served.name not in sent and not served.part_of:
            bases.send(writer, name, served, reader.chunks(tensor, served.dtype))
        else:
            _send_whole(writer, reader, name, tensor, served.dtype)
        sent.add(served.name)
    writer.flush()


def send_factors(writer: BatchWriter, source: Source, catalog: Catalog) -> None:
    """The server holds a factor in the dtype of the weight that it adapts, and does the checks."""
    reader = ChunkReader()
    for name, tensor in source.tensors():
        module, _ = split_factor_name(name) or ("", "")
        own = dtype_of(tensor)
        weight = None if own is DType.INT64 else catalog.find(f"{module}.weight")
        _send_whole(writer, reader, name, tensor, weight.dtype if weight else own)
    writer.flush()


def _send_whole(
    writer: BatchWriter, reader: ChunkReader, name: str, tensor: Tensor, served: DType
) -> None:
    if writer.takes_on_gpu(tensor):
        # In the served dtype even if that is wider, since the server casts on the host.
        writer.declare(TensorSpec(name, served, tuple(tensor.shape)))
        writer.write_on_gpu(tensor, served)
        return
    own = dtype_of(tensor)
    dtype = own if own.itemsize < served.itemsize else served
    writer.declare(TensorSpec(name, dtype, tuple(tensor.shape)))
    for chunk in reader.chunks(tensor, dtype):
        writer.write(chunk)
