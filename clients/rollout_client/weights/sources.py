"""Whatever holds the caller's weights, as (name, tensor) pairs that come one at a time."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from safetensors import SafetensorError, safe_open

from rollout_client.weights.changes import ChangeCheck
from rollout_client.weights.options import Progress, WeightSource
from rollout_client.weights.sharding import (
    gathered,
    gathered_unless_in_slices,
    is_dtensor,
    local_shard,
)
from rollout_client.weights.tensors import Tensor, is_instance, is_module, is_torch_tensor
from rollout_grpc.core.catalog import Catalog, quoted
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.tensor_files import checkpoint_files
from rollout_grpc.core.weights import ServedTensor

if TYPE_CHECKING:
    from rollout_client.weights.modules import ModuleTensors

_SOURCES = "a module, a state dict, (name, tensor) pairs, or a folder of safetensors"


class Source:
    """Pulls nothing until it is read, and never closes an iterator that belongs to the caller."""

    def __init__(
        self, source: WeightSource, progress: Progress | None = None, *, keep_shards: bool = False
    ) -> None:
        """With `keep_shards`, a DTensor is not gathered if its ranks can each send a slice."""
        self._gather = gathered_unless_in_slices if keep_shards else gathered
        self._pairs: Iterable[Any]
        self._progress = progress
        self._files: list[Path] = []
        if is_module(source):
            from rollout_client.weights.modules import ModuleTensors  # It imports torch.

            source = ModuleTensors(source)
        self._source = source
        if _is_module_tensors(source):
            source.gather = self._gather
            self._pairs = source
        elif isinstance(source, str | os.PathLike):
            self._files = _safetensors_files(Path(source).expanduser())
            self._pairs = _read_files(self._files)
        elif isinstance(source, Mapping):
            self._pairs = source.items()
        elif isinstance(source, Iterable) and not (_is_array(source) or isinstance(source, bytes)):
            self._pairs = source
        else:
            raise InvalidRequestError(f"Weights must be {_SOURCES}, not {type(source).__name__}.")
        self._unread: Iterator[Any] | None = None

    @property
    def is_checkpoint(self) -> bool:
        return bool(self._files)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._gather(tensor)) for name, tensor in self._read())

    def skip_rest(self) -> None:
        """After a failure. The other ranks would wait for this one to gather tensors with them."""
        with contextlib.suppress(Exception):  # The first failure is the one to report.
            for _, tensor in () if self._files else self._unread or self._pairs:
                self._gather(tensor)

    def matched(self, catalog: Catalog) -> Iterator[tuple[str, Tensor, ServedTensor]]:
        """Each tensor with the served one that it stands for. Tied ones may come only once."""
        pairs = self._read()
        first_names: dict[str, str] = {}
        for name, tensor in pairs:
            served = catalog.find(name, tuple(tensor.shape))
            if served is None:
                if not catalog.is_obsolete(name):
                    # Reading on lets the error count every unknown name.
                    catalog.check_known([name, *(later for later, _ in pairs)])
                continue
            first = first_names.setdefault(served.name, name)
            if first == name or not self._are_one(first, name):
                yield name, self._gather(tensor), served

    def _are_one(self, first: str, second: str) -> bool:
        source = self._source
        if _is_module_tensors(source):
            return source.tied_to.get(second) == first
        # From any other source, equal addresses may only mean that a buffer was used again.
        return isinstance(source, dict) and _same_memory(source[first], source[second])

    def _read(self) -> Iterator[tuple[str, Tensor]]:
        done, total = 0, self._total_bytes() if self._progress else None
        throughout = self._watch_all()
        trained: list[tuple[str, Tensor]] = []
        self._unread = iter(self._pairs)
        for name, tensor in map(_checked, self._unread):
            # An iterator may change its own tensors, but only while it is being pulled. The first
            # trained one stands for the others, since an optimizer's step changes them all.
            if not trained and _is_trained(tensor):
                trained = [(name, tensor)]
            meanwhile = ChangeCheck(dict([*trained, (name, tensor)]).items())
            yield name, tensor
            if self._progress:
                done += math.prod(tensor.shape) * tensor.itemsize
                self._progress(done if total is None else min(done, total), total)
            meanwhile.check()
        throughout.check()
        if self._progress:
            self._progress(total or done, total or done)

    def _watch_all(self) -> ChangeCheck:
        """Over the tensors that exist before the reading begins."""
        source = self._source
        if _is_module_tensors(source):
            return ChangeCheck(source.originals(), sample=not source.has_flat_shards)
        if isinstance(source, list | tuple):
            pairs = ((p[0], p[1]) for p in source if isinstance(p, list | tuple) and len(p) == 2)
            return ChangeCheck(pairs, sample=True)
        return ChangeCheck(source.items() if isinstance(source, dict) else (), sample=True)

    def _total_bytes(self) -> int | None:
        """It may be a little high, by the files' headers or by adapters that are merged."""
        if self._files:
            return sum(path.stat().st_size for path in self._files if path.is_file())
        source = self._source
        if _is_module_tensors(source):
            return source.total_bytes()
        if not isinstance(source, dict):  # Another mapping may load each value that is asked for.
            return None
        return sum(getattr(value, "nbytes", 0) for value in source.values())


def _is_module_tensors(source: object) -> TypeGuard[ModuleTensors]:
    return is_instance(source, "rollout_client.weights.modules", "ModuleTensors")


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _is_trained(tensor: Any) -> bool:
    return is_instance(tensor, "torch.nn", "Parameter") and tensor.requires_grad


def _same_memory(first: Any, second: Any) -> bool:
    if not is_torch_tensor(first):
        return first is second
    import torch

    if is_dtensor(first) and is_dtensor(second):
        first, second = local_shard(first), local_shard(second)
        # Every rank must come to the same answer, and an empty shard has no address.
        if first.untyped_storage() is not second.untyped_storage():
            return False
    if not type(first) is type(second) is torch.Tensor:
        return False
    one, other = ((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (first, second))
    return one == other


def _checked(pair: object) -> tuple[str, Tensor]:
    match pair:
        case (str() as name, tensor) if is_torch_tensor(tensor):
            if tensor.is_meta or tensor.is_complex() or tensor.is_sparse or tensor.is_quantized:
                raise InvalidRequestError(
                    f"{quoted(name)} is a meta, complex, sparse or quantized tensor. "
                    "Send dense tensors of real numbers that hold their values."
                )
            return name, tensor
        case (str() as name, array) if _is_array(array):
            return name, _on_host(name, array)
        case (str() as name, value):
            raise InvalidRequestError(f"{quoted(name)} is {type(value).__name__}, not a tensor.")
    raise InvalidRequestError(
        f"The weights hold a {type(pair).__name__} where a (name, tensor) pair belongs. "
        f"Pass {_SOURCES}: named_parameters(), say, not parameters()."
    )


def _on_host(name: str, values: object) -> Tensor:
    try:
        array = np.asarray(values)
    # JAX's errors, for an array that is traced, was donated, or lies partly on other hosts.
    except (RuntimeError, TypeError) as error:
        raise InvalidRequestError(f"{quoted(name)} cannot be read: {error}") from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InvalidRequestError(f"{quoted(name)} holds {array.dtype}, not real numbers.")
    return array


def _safetensors_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InvalidRequestError(f"There is no folder {str(path)!r}. Weights must be {_SOURCES}.")
    return checkpoint_files(path)


def _read_files(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    # Torch maps a file, where numpy copies each tensor out of it.
    framework = "pt" if importlib.util.find_spec("torch") else "numpy"
    if framework == "numpy":
        import ml_dtypes  # noqa: F401  It gives numpy the name "bfloat16".
    for path in files:
        try:
            with safe_open(path, framework) as file:
                for name in file.offset_keys():
                    yield name, file.get_tensor(name)
        # Numpy has no attribute for an 8-bit float.
        except (OSError, SafetensorError, AttributeError) as error:
            raise InvalidRequestError(f"{str(path)!r} cannot be read: {error}") from None
