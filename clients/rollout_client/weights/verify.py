"""Checks by digest that the served weights are the caller's."""

import xxhash

from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.calls import describe_weights
from rollout_client.weights.cancellation import Cancellation
from rollout_client.weights.options import WeightSource
from rollout_grpc.core.catalog import Catalog, first_few
from rollout_grpc.core.errors import InvalidRequestError, WeightMismatchError


def verify_weights(
    connection: Connection,
    source: WeightSource,
    *,
    partial: bool = False,
    timeout: float | None = None,
    cancellation: Cancellation | None = None,
) -> int:
    """Compares in the served dtype, and returns the version that was compared."""
    # These import torch, which a client that only samples never needs.
    from rollout_client.weights.reader import ChunkReader
    from rollout_client.weights.sources import Source

    tensors = Source(source)
    cancellation = cancellation or Cancellation()
    attempts = Attempts(connection, timeout, "digesting its weights")
    weights = describe_weights(connection, attempts, cancellation, digests=True)

    reader = ChunkReader()
    seen: set[str] = set()
    differing: list[str] = []
    for name, tensor, served in tensors.matched(Catalog(weights)):
        cancellation.check()
        digest = xxhash.xxh3_128()
        for chunk in reader.chunks(tensor, served.dtype):
            digest.update(chunk)
        if tuple(tensor.shape) != served.shape or digest.hexdigest() != served.digest:
            differing.append(name)
        seen.add(served.name)
    if not seen:
        raise InvalidRequestError("There are no tensors to compare. Is the iterator used up?")

    absent = [] if partial else [t.name for t in weights.tensors if t.name not in seen]
    faults = [
        f"{len(names):,} of {len(weights.tensors):,} tensors {fault} ({first_few(names)})"
        for names, fault in ((differing, "differ"), (absent, "were not given"))
        if names
    ]
    if faults:
        raise WeightMismatchError(
            f"The server at {connection.address} serves other weights, as version "
            f"{weights.policy_version}: {' and '.join(faults)}.",
            (*differing, *absent),
        )
    return weights.policy_version
