"""Sums and gathers among ranks on a CPU, through memory that they share.

gloo hands each message between several threads, which took a third of a decoding step.
"""

import os
from collections.abc import Sequence

import torch

from rollout_grpc.cluster.tensor_parallel.channel import Channel

_SLOT_BYTES = 4 << 20


class Collectives:
    """Every rank makes the same calls in the same order, and gets the very same bits.

    `channels` lead from rank 0 to each other rank, and from any other to rank 0.
    """

    def __init__(self, folder: str, rank: int, size: int, channels: Sequence[Channel]) -> None:
        self.size, self._rank, self._channels = size, rank, channels
        path, count = os.path.join(folder, "slots"), 2 * size * _SLOT_BYTES
        memory = torch.from_file(path, shared=True, size=count, dtype=torch.uint8)
        # Two sets take turns, so that a rank may write while a slower one still reads.
        self._slots, self._other_slots = memory.view(2, size, _SLOT_BYTES).unbind()
        self._signal = memoryview(bytearray(1))

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        """It may overwrite `part`."""
        part = part.contiguous()
        for piece in part.view(-1).split(_SLOT_BYTES // part.itemsize):
            torch.sum(self._share(piece), 0, out=piece)
        return part

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """The ranks' parts, joined along the last dimension."""
        width = part.shape[-1]
        whole = part.new_empty((*part.shape[:-1], self.size * width))
        rows = _SLOT_BYTES // (width * part.itemsize)
        pieces, places = part.reshape(-1, width), whole.view(-1, self.size, width)
        for piece, place in zip(pieces.split(rows), places.split(rows), strict=True):
            place.copy_(self._share(piece).transpose(0, 1))
        return whole

    def _share(self, piece: torch.Tensor) -> torch.Tensor:
        """Every rank's piece, stacked. They stay until the next call has returned."""
        self._slots, self._other_slots = self._other_slots, self._slots
        pieces = self._slots.view(piece.dtype)[:, : piece.numel()].view(self.size, *piece.shape)
        pieces[self._rank].copy_(piece)
        self._barrier()
        return pieces

    def _barrier(self) -> None:
        """Rank 0 tells each rank as soon as all but that one have arrived."""
        *others, last = self._channels
        for channel in others:
            channel.receive_into(self._signal)
        last.send_bytes(self._signal)
        last.receive_into(self._signal)
        for channel in others:
            channel.send_bytes(self._signal)
