"""The served model's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import xxhash

from rollout_grpc.core.catalog import Catalog
from rollout_grpc.core.weights import ServedTensor, ServedWeights
from rollout_grpc.weights.memory import DeviceMemory, HostMemory, Memory
from rollout_grpc.weights.names import checkpoint_names, obsolete_patterns, tied_groups
from rollout_grpc.weights.tensors import bytes_of, torch_dtype, wire_dtype

_DIGEST_STEP = 1 << 24


class WeightStore:
    """Takes over a model's memory. Tensors go by their first name in the state dict.

    One thread uses a store at a time. The function from `prepare_swap` may run on another while
    that thread waits. After a swap nobody may read the earlier tensors: they are the next spares.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        groups = tied_groups(model)
        spellings = checkpoint_names(model)
        self._holders = [list(group.values()) for group in groups]
        tensors = tuple(
            ServedTensor(
                (*group, *(spellings[name] for name in group if name in spellings)),
                wire_dtype(tensor.dtype),
                tuple(tensor.shape),
            )
            for group, (tensor, *_) in zip(groups, self._holders, strict=True)
        )
        self._weights = ServedWeights(tensors=tensors, obsolete_patterns=obsolete_patterns(model))
        self._index = {tensor.name: index for index, tensor in enumerate(tensors)}
        self._digests: dict[str, str] = {}
        on_host = all(group[0].is_cpu for group in self._holders)
        self._memory: Memory = (HostMemory if on_host else DeviceMemory)(self._holders)
        self.catalog = Catalog(self._weights)

    @property
    def nbytes(self) -> int:
        """The size of the weights, and so of the host memory that staging will take."""
        return sum(group[0].nbytes for group in self._holders)

    def served(self, name: str) -> torch.Tensor:
        return self._holders[self._index[name]][0].detach()

    def spare(self, name: str) -> torch.Tensor:
        return self._memory.spare(self._index[name])

    def digest(self, name: str) -> str:
        if name not in self._digests:
            self._digests[name] = digest_of(self.served(name))
        return self._digests[name]

    def describe(self, *, digests: bool) -> ServedWeights:
        """Without digests, any thread may call it at any time."""
        if not digests:
            return self._weights
        tensors = tuple(replace(t, digest=self.digest(t.name)) for t in self._weights.tensors)
        return replace(self._weights, tensors=tensors)

    def prepare_swap(self, names: Sequence[str]) -> Callable[[], None]:
        for name in names:
            self._digests.pop(name, None)
        return self._memory.prepare_swap([self._index[name] for name in names])

    def release_spares(self) -> None:
        self._memory.release_spares()


def digest_of(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_128()
    dtype = torch_dtype(wire_dtype(tensor.dtype))
    for piece in tensor.reshape(-1).split(_DIGEST_STEP):
        digest.update(bytes_of(piece.to("cpu", dtype)).data)
    return digest.hexdigest()
