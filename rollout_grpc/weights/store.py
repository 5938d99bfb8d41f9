"""The served model's tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
import xxhash

from rollout_grpc.core.catalog import Catalog
from rollout_grpc.core.slices import Slice
from rollout_grpc.core.weights import MAX_SLICES, ServedTensor, ServedWeights, TensorSpec
from rollout_grpc.weights.conversions import Conversion, find_conversions
from rollout_grpc.weights.cuda_memory import CudaMemory
from rollout_grpc.weights.memory import DeviceMemory, Holders, HostMemory, InPlaceMemory, Memory
from rollout_grpc.weights.names import Aliases, obsolete_patterns, tied_groups
from rollout_grpc.weights.tensors import bytes_of, sliced, torch_dtype, wire_dtype

_DIGEST_STEP = 1 << 24


def memory_for(holders: Sequence[Holders]) -> Memory:
    if all(group[0].is_cpu for group in holders):
        return HostMemory(holders)
    on_gpu = all(group[0].is_cuda for group in holders)
    return CudaMemory(holders) if on_gpu else DeviceMemory(holders)


class WeightStore:
    """Takes over a model's memory. Tensors go by their first name in the state dict.

    One thread uses a store at a time. `swap` may run on another while that thread waits.
    After a swap nobody may read the earlier tensors: they are the next spares.
    Whether the tensors hold usable values is not known here: the engine's `weights_state` says.
    """

    def __init__(
        self, model: torch.nn.Module, memory: Callable[[Sequence[Holders]], Memory] = memory_for
    ) -> None:
        self.model = model
        self.in_place = False
        self.swaps = 0
        groups = tied_groups(model)
        self._aliases = Aliases(model)
        others = self._aliases.of([name for group in groups for name in group])
        self._holders = [list(group.values()) for group in groups]
        self.tensors = tuple(
            ServedTensor(
                (*group, *(other for name in group for other in others[name])),
                wire_dtype(tensor.dtype),
                tuple(tensor.shape),
                outside_language_model=not any(map(self._aliases.in_language_model, group)),
            )
            for group, (tensor, *_) in zip(groups, self._holders, strict=True)
        )
        self._weights = ServedWeights(
            tensors=self.tensors, obsolete_patterns=obsolete_patterns(model)
        )
        self._index = {name: index for index, group in enumerate(groups) for name in group}
        self._digests: dict[str, dict[Slice | None, str]] = {}
        self._memory = memory(self._holders)
        self.gpu = self._memory.gpu

    def adopt_thread(self) -> None:
        """Call it first on the thread that stages."""
        self._memory.adopt_thread()

    def write_in_place(self) -> None:
        """From now on, each tensor is its own spare."""
        self.in_place = True
        self._memory = InPlaceMemory(self._holders, self._memory)

    @property
    def nbytes(self) -> int:
        """The size of the weights, and so of the memory that staging will take."""
        return sum(group[0].numel() * group[0].itemsize for group in self._holders)

    def catalog(self, *, checkpoint_first: bool = False) -> Catalog:
        return Catalog(
            self._weights, lambda: list(self.conversions), checkpoint_first=checkpoint_first
        )

    @cached_property
    def conversions(self) -> Mapping[ServedTensor, Conversion]:
        """By each of their parts. Found on first use, since most runs push no checkpoint."""
        conversions = find_conversions(self.model)
        others = self._aliases.of(dict.fromkeys(n for c in conversions for n in c.parts))
        by_part = {}
        for conversion in conversions:
            targets = [self.entry(name) for name in conversion.targets]
            part_of = tuple(target.name for target in targets)
            for name, shape in conversion.parts.items():
                # Shortened, a part's name might be that of a served tensor, and hide it.
                names = (name, *(other for other in others[name] if other not in self._index))
                by_part[ServedTensor(names, targets[0].dtype, shape, part_of=part_of)] = conversion
        return by_part

    def entry(self, name: str) -> ServedTensor:
        return self.tensors[self._index[name]]

    def is_own_name(self, name: str) -> bool:
        """Whether the state dict has it."""
        return name in self._index

    def like(self, name: str) -> torch.Tensor:
        """For the tensor's dtype, shape and device. It may hold only a shard of its values."""
        return self._holders[self._index[name]][0]

    def served(self, name: str) -> torch.Tensor:
        return self._memory.served(self._index[name])

    def served_parts(self, conversion: Conversion) -> Mapping[str, torch.Tensor]:
        return conversion.split({name: self.served(name).cpu() for name in conversion.targets})

    def spare(self, name: str) -> torch.Tensor:
        return self._memory.spare(self._index[name])

    def filled(self, name: str) -> None:
        self._memory.filled(self._index[name])

    def staged(self, name: str) -> torch.Tensor:
        return self._memory.staged(self._index[name])

    def digest(self, name: str, part: Slice | None = None) -> str:
        known = self._digests.setdefault(name, {})
        if part not in known:
            if len(known) > MAX_SLICES:
                known.clear()
            known[part] = digest_of(sliced(self.served(name), part))
        return known[part]

    def digests_of(self, specs: Iterable[TensorSpec]) -> tuple[str, ...]:
        """One is empty where no tensor has that name and shape."""
        return tuple(
            self.digest(self.entry(spec.name).name, spec.slice)
            if spec.name in self._index and self.entry(spec.name).shape == spec.shape
            else ""
            for spec in specs
        )

    def describe(self, *, digests: bool, checkpoint: bool = False) -> ServedWeights:
        """With neither option, any thread may call it at any time."""
        weights = self._weights
        if checkpoint:
            weights = replace(weights, checkpoint_tensors=tuple(self.conversions))
        if not digests:
            return weights
        of_parts = {
            (conversion, name): digest_of(part)
            for conversion in (set(self.conversions.values()) if checkpoint else ())
            for name, part in self.served_parts(conversion).items()
        }
        return replace(
            weights,
            tensors=tuple(replace(t, digest=self.digest(t.name)) for t in weights.tensors),
            checkpoint_tensors=tuple(
                replace(t, digest=of_parts[self.conversions[t], t.name])
                for t in weights.checkpoint_tensors
            ),
        )

    def prepare_swap(self, names: Iterable[str]) -> None:
        self._memory.prepare_swap([self._index[name] for name in names])

    def swap(self, names: Collection[str]) -> None:
        """Serves the spares of the tensors that were just prepared."""
        self._memory.swap([self._index[name] for name in names])
        self.swaps += 1
        for name in names:
            self._digests.pop(name, None)

    def release_spares(self) -> None:
        self._memory.release_spares()

    def release_all(self) -> None:
        """Buffers that are not in the state dict, such as rotary tables, keep their values."""
        self._memory.release_all()


def digest_of(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_128()
    dtype = torch_dtype(wire_dtype(tensor.dtype))
    for piece in tensor.reshape(-1).split(_DIGEST_STEP):
        digest.update(bytes_of(piece.to("cpu", dtype).contiguous()).data)
    return digest.hexdigest()
