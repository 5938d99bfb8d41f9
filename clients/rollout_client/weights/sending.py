"""Chooses the form in which each tensor travels."""

from dataclasses import replace

from rollout_client.weights.bases import Bases
from rollout_client.weights.batches import BatchWriter
from rollout_client.weights.reader import ChunkReader
from rollout_client.weights.senders import Senders, Share
from rollout_client.weights.sources import Source
from rollout_client.weights.tensors import dtype_of
from rollout_grpc.core.adapters import split_factor_name
from rollout_grpc.core.catalog import Catalog, check_fit
from rollout_grpc.core.weights import DType, TensorSpec


def send_tensors(
    writer: BatchWriter, source: Source, senders: Senders, catalog: Catalog, bases: Bases | None
) -> None:
    reader = ChunkReader()
    met: set[str] = set()
    for name, tensor, served in source.matched(catalog):
        spec = TensorSpec(name, dtype_of(tensor), tuple(tensor.shape))
        check_fit(spec, served)
        # A tied tensor's second copy goes whole: the server only compares it with the first.
        may_be_delta = served.name not in met and not served.part_of
        met.add(served.name)
        if not (share := senders.share(tensor)):
            continue
        if bases is not None and may_be_delta:
            spec = replace(spec, dtype=served.dtype, slice=share.slice)
            bases.send(writer, spec, served.name, reader.chunks(share.values, served.dtype))
        else:
            _send_whole(writer, reader, name, share, served.dtype)
    writer.flush()


def send_factors(writer: BatchWriter, source: Source, senders: Senders, catalog: Catalog) -> None:
    """The server holds a factor in the dtype of the weight that it adapts, and does the checks."""
    reader = ChunkReader()
    for name, tensor in source.tensors():
        module, _ = split_factor_name(name) or ("", "")
        own = dtype_of(tensor)
        weight = None if own is DType.INT64 else catalog.find(f"{module}.weight")
        if share := senders.share(tensor):
            _send_whole(writer, reader, name, share, weight.dtype if weight else own)
    writer.flush()


def _send_whole(
    writer: BatchWriter, reader: ChunkReader, name: str, share: Share, served: DType
) -> None:
    values = share.values
    if writer.takes_on_gpu(values):
        # In the served dtype even if that is wider, since the server casts on the host.
        writer.declare(TensorSpec(name, served, share.shape, slice=share.slice))
        writer.write_on_gpu(values, served)
        return
    own = dtype_of(values)
    dtype = own if own.itemsize < served.itemsize else served
    writer.declare(TensorSpec(name, dtype, share.shape, slice=share.slice))
    for piece in reader.pieces(values, dtype):
        writer.write(piece)
