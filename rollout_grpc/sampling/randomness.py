"""Counter-based randomness: a token depends on its seed, sample index and position alone."""

import struct
from collections.abc import Iterable
from itertools import starmap

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from rollout_grpc.sampling.logits import in_blocks

_COUNTER = struct.Struct("<QQQ")


def uniforms(counters: Iterable[tuple[int, int, int]]) -> NDArray[np.float32]:
    """For each seed, index and position, two independent numbers in [0, 1)."""
    digests = b"".join(map(xxhash.xxh3_128_digest, starmap(_COUNTER.pack, counters)))
    return np.array((np.frombuffer(digests, ">u8").reshape(-1, 2) >> 40) / 2**24, np.float32)


def choose(weights: torch.Tensor, uniform: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Picks a column of each row in proportion to its weight. Also returns each row's total.

    `uniform` is `[rows, 2]`. One picks a block of columns and the other a column in it, which
    spares a running sum over the whole vocabulary.
    """
    blocks = in_blocks(weights)
    totals = blocks.sum(-1)
    block = _invert(totals, uniform[:, :1])
    inside = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * blocks.shape[2] + _invert(inside, uniform[:, 1:]), totals.sum(-1)


def _invert(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    # A parallel running sum can rise by a rounding error at a weight of zero.
    reached = weights.cumsum(-1).masked_fill_(weights == 0, 0)
    return (reached > uniform * reached.amax(-1, keepdim=True)).to(torch.uint8).argmax(-1)
