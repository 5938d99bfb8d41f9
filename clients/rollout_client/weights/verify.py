"""Checks by digest that the served weights are the caller's."""

import math

import xxhash

from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.adapters import choose_form
from rollout_client.weights.calls import describe_weights
from rollout_client.weights.cancellation import Cancellation
from rollout_client.weights.options import Progress, WeightSource
from rollout_client.weights.reader import ChunkReader
from rollout_client.weights.sources import Source
from rollout_client.weights.tensors import is_module
from rollout_grpc.core.adapters import split_factor_name
from rollout_grpc.core.catalog import Catalog, first_few, quoted, unwrap
from rollout_grpc.core.errors import InvalidRequestError, WeightMismatchError
from rollout_grpc.core.weights import AdapterSpec, ServedTensor, ServedWeights


def verify_weights(
    connection: Connection,
    source: WeightSource,
    *,
    partial: bool = False,
    adapter: str | None = None,
    progress: Progress | None = None,
    timeout: float | None = None,
    cancellation: Cancellation | None = None,
) -> int:
    """Compares in the served dtype, and returns the version that was compared."""
    form = choose_form(source, adapter)
    tensors = Source(form.tensors, progress)
    cancellation = cancellation or Cancellation()
    weights = describe_weights(
        connection,
        Attempts(connection, timeout, "digesting its weights"),
        cancellation,
        digests=True,
        adapter=form.adapter.name if form.adapter else "",
        checkpoint=not is_module(source),
    )
    server = f"The server at {connection.address}"
    if not any(tensor.digest for tensor in weights.tensors):
        raise WeightMismatchError(
            f"{server} holds no usable weights now: it has freed them, or is overwriting them.",
            tuple(tensor.name for tensor in weights.tensors),
        )
    catalog = Catalog(
        weights, lambda: weights.checkpoint_tensors, checkpoint_first=tensors.is_checkpoint
    )
    if form.adapter:  # A factor that is not served is a difference, not a misspelling.
        found = ((name, tensor, catalog.find(name)) for name, tensor in tensors.tensors())
    else:
        found = (match for match in tensors.matched(catalog))

    reader = ChunkReader()
    seen: set[ServedTensor] = set()
    differing: list[str] = []
    for name, tensor, served in found:
        cancellation.check()
        if served is None:
            differing.append(name)
            continue
        seen.add(served)
        digest = xxhash.xxh3_128()
        for chunk in reader.chunks(tensor, served.dtype):
            digest.update(chunk)
        same = tuple(tensor.shape) == served.shape and digest.hexdigest() == served.digest
        ours, theirs = _scale(form.adapter, name), _scale(weights.adapter, served.name)
        if not (same and math.isclose(ours, theirs)):
            differing.append(name)
    if not (seen or differing):
        raise InvalidRequestError("There are no tensors to compare. Is the iterator used up?")

    absent = [] if partial else _absent(weights, catalog, seen)
    differ = "differ in their values or scales" if form.adapter else "differ"
    count = max(len(weights.tensors), len(seen))
    faults = [
        f"{len(names):,} of {count:,} tensors {fault} ({first_few(names)})"
        for names, fault in ((differing, differ), (absent, "were not given"))
        if names
    ]
    if faults:
        what = f"another adapter {quoted(form.adapter.name)}" if form.adapter else "other weights"
        raise WeightMismatchError(
            f"{server} serves {what}, as version {weights.policy_version}: {' and '.join(faults)}.",
            (*differing, *absent),
        )
    return weights.policy_version


def _scale(adapter: AdapterSpec | None, factor: str) -> float:
    if adapter is None:
        return 1.0
    module, _ = split_factor_name(factor) or ("", "")
    scales = adapter.module_scales
    return scales.get(module, scales.get(unwrap(module), adapter.scale))


def _absent(weights: ServedWeights, catalog: Catalog, seen: set[ServedTensor]) -> list[str]:
    """A tensor that was given in parts counts once they add up to its size."""
    sizes = {tensor.name: math.prod(tensor.shape) for tensor in weights.tensors}
    lacking: dict[tuple[str, ...], int] = {}
    for tensor in seen:
        names = tensor.part_of or (tensor.name,)
        lacking.setdefault(names, sum(sizes[name] for name in names))
        lacking[names] -= math.prod(tensor.shape)
    return catalog.missing({name for names, size in lacking.items() if size <= 0 for name in names})
