"""A trainer's tensor as chunks of bytes in host memory."""

from collections.abc import Iterator

import torch

from rollout_grpc.core.weights import DType

# A chunk stays in the processor's cache between its checksum and its copy, at both ends.
CHUNK_BYTES = 512 << 10
_SCRATCH_BYTES = 8 << 20


def dtype_of(tensor: torch.Tensor) -> DType:
    """The wire has no other dtypes: the remaining ones travel as float32 or int64."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name in tuple(DType):
        return DType(name)
    return DType.FLOAT32 if tensor.dtype.is_floating_point else DType.INT64


class ChunkReader:
    """Reads in place where it can, and otherwise through one small buffer."""

    def __init__(self) -> None:
        self._scratch: torch.Tensor | None = None

    def chunks(self, tensor: torch.Tensor, dtype: DType) -> Iterator[memoryview]:
        """Each chunk is valid until the next is pulled."""
        values = tensor.detach().contiguous().view(-1)
        wanted = getattr(torch, dtype.value)
        step = _SCRATCH_BYTES // dtype.itemsize
        for start in range(0, len(values), step):
            piece = values[start : start + step]
            if not piece.is_cpu or piece.dtype != wanted:
                piece = self._scratch_for(piece).view(wanted)[: len(piece)].copy_(piece)
            data = piece.view(torch.uint8).numpy().data
            for offset in range(0, len(data), CHUNK_BYTES):
                yield data[offset : offset + CHUNK_BYTES]

    def _scratch_for(self, piece: torch.Tensor) -> torch.Tensor:
        if self._scratch is None:
            self._scratch = torch.empty(
                _SCRATCH_BYTES, dtype=torch.uint8, device="cpu", pin_memory=piece.is_cuda
            )
        return self._scratch
