"""A trainer's tensor as chunks of bytes in host memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollout_client.weights.tensors import Tensor
from rollout_grpc.core.weights import DType

if TYPE_CHECKING:
    import torch

# A chunk stays in the processor's cache between its checksum and its copy, at both ends.
CHUNK_BYTES = 512 << 10
_PIECE_BYTES = 8 << 20


class ChunkReader:
    """Reads in place where it can, and otherwise through one small buffer."""

    def __init__(self) -> None:
        self._scratch: torch.Tensor | None = None

    def chunks(self, tensor: Tensor, dtype: DType) -> Iterator[memoryview]:
        """Each chunk is valid until the next is pulled."""
        return (chunk for piece in self.pieces(tensor, dtype) for chunk in chunks_of(piece))

    def pieces(self, tensor: Tensor, dtype: DType) -> Iterator[memoryview]:
        """Runs of several chunks. Each is valid until the next is pulled."""
        if isinstance(tensor, np.ndarray):
            return _array_pieces(tensor, dtype)
        return self._tensor_pieces(tensor, dtype)

    def _tensor_pieces(self, tensor: torch.Tensor, dtype: DType) -> Iterator[memoryview]:
        import torch

        values = tensor.detach().contiguous().view(-1)
        wanted = getattr(torch, dtype.value)
        step = _PIECE_BYTES // dtype.itemsize
        for start in range(0, len(values), step):
            piece = values[start : start + step]
            if not piece.is_cpu or piece.dtype != wanted:
                if self._scratch is None:
                    self._scratch = torch.empty(
                        _PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=piece.is_cuda
                    )
                piece = self._scratch.view(wanted)[: len(piece)].copy_(piece)
            yield piece.view(torch.uint8).numpy().data


def chunks_of(piece: memoryview) -> Iterator[memoryview]:
    return (piece[at : at + CHUNK_BYTES] for at in range(0, len(piece), CHUNK_BYTES))


def _array_pieces(array: NDArray[Any], dtype: DType) -> Iterator[memoryview]:
    import ml_dtypes  # noqa: F401  It gives numpy the name "bfloat16".

    values = array.ravel()
    step = _PIECE_BYTES // dtype.itemsize
    for start in range(0, len(values), step):
        # The server refuses what has overflowed, and names the tensor.
        with np.errstate(over="ignore", invalid="ignore"):
            piece = values[start : start + step].astype(dtype.value, copy=False)
        yield piece.view(np.uint8).data
