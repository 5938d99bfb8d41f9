"""What an engine serves, read out as an update that another engine can take."""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from rollout_grpc.core.errors import ConflictError
from rollout_grpc.core.weights import Batch, Chunk, Manifest, TensorSpec
from rollout_grpc.updates.thread import WeightsThread
from rollout_grpc.weights.tensors import bytes_of, torch_dtype, wire_dtype

_BATCH_BYTES = 4 << 20


def spec_of(name: str, tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(name, wire_dtype(tensor.dtype), tuple(tensor.shape))


class Export:
    """It holds up no update. If one changes the tensors meanwhile, `batches` raises."""

    def __init__(
        self,
        manifest: Manifest,
        specs: Sequence[TensorSpec],
        tensor: Callable[[str], torch.Tensor],
        thread: WeightsThread,
        unchanged: Callable[[], bool],
    ) -> None:
        self.manifest = replace(manifest, tensors=tuple(specs))
        self._tensor = lru_cache(1)(tensor)  # A sharded tensor is gathered once for all its pieces.
        self._thread, self._unchanged = thread, unchanged

    async def batches(self) -> AsyncIterator[Batch]:
        """Their bytes are copies."""
        pieces: list[tuple[int, slice]] = []
        size = 0
        for index, spec in enumerate(self.manifest.tensors):
            count, step = math.prod(spec.shape), _BATCH_BYTES // spec.dtype.itemsize
            for start in range(0, count, step):
                piece_size = min(step, count - start) * spec.dtype.itemsize
                if size + piece_size > _BATCH_BYTES:
                    yield await self._thread.run(self._read, pieces)
                    pieces, size = [], 0
                pieces.append((index, slice(start, start + step)))
                size += piece_size
        yield await self._thread.run(self._read, pieces)

    def _read(self, pieces: list[tuple[int, slice]]) -> Batch:
        if not self._unchanged():
            raise ConflictError("The weights changed while they were being read. Read them again.")
        chunks = []
        for index, span in pieces:
            spec = self.manifest.tensors[index]
            values = self._tensor(spec.name).view(-1)[span].to("cpu", torch_dtype(spec.dtype))
            data = memoryview(bytes_of(values).tobytes())
            chunks.append(Chunk(index, span.start * spec.dtype.itemsize, data))
        return Batch(chunks=tuple(chunks))
