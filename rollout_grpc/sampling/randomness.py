"""Counter-based randomness: a token depends on its seed, sample index and position alone."""

import operator
import struct
from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from rollout_grpc.sampling.logits import in_blocks

_POSITION = struct.Struct("<Q")


def random_stream(seed: int, index: int) -> bytes:
    """Names one sample's random numbers."""
    return struct.pack("<QQ", seed, index)


def uniforms(streams: Iterable[bytes], positions: Iterable[int]) -> NDArray[np.float32]:
    """For each stream, its two independent numbers in [0, 1) at that position."""
    counters = map(operator.add, streams, map(_POSITION.pack, positions))
    digests = b"".join(map(xxhash.xxh3_128_digest, counters))
    return np.array((np.frombuffer(digests, ">u8").reshape(-1, 2) >> 40) / 2**24, np.float32)


def choose(weights: torch.Tensor, uniform: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Picks a column of each row in proportion to its weight. Also returns each row's total.

    `uniform` is `[rows, 2]`. One picks a block of columns and the other a column in it, which
    spares a running sum over the whole vocabulary.
    """
    blocks = in_blocks(weights)
    totals = blocks.sum(-1)
    block = _invert(totals, uniform[:, :1]).clamp_(max=totals.shape[1] - 1)
    first_blocks = torch.arange(0, totals.numel(), totals.shape[1], device=blocks.device)
    inside = blocks.flatten(0, 1).index_select(0, first_blocks + block)
    picks = _invert(inside, uniform[:, 1:]).add_(block, alpha=blocks.shape[2])
    # A row of NaN reaches no column, and gets the last one.
    return picks.clamp_(max=weights.shape[1] - 1), totals.sum(-1)


def _invert(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    reached = weights.cumsum(-1)
    if weights.device.type != "cpu":  # A parallel running sum can rise at a weight of 0, or fall.
        reached = reached.masked_fill_(weights == 0, 0).cummax(-1).values
    return torch.searchsorted(reached, uniform * reached[:, -1:], right=True).view(-1)
