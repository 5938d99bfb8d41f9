"""Counter-based randomness: a draw depends on its seed, sample index and position alone."""

import struct

import torch
import xxhash

from rollout_grpc.sampling.logits import in_blocks


def uniforms(seed: int, index: int, position: int) -> tuple[float, float]:
    """Two independent numbers in [0, 1), each exact in float32."""
    bits = xxhash.xxh3_128_intdigest(struct.pack("<QQQ", seed, index, position))
    return (bits >> 104) / 2**24, (bits >> 40 & 0xFFFFFF) / 2**24


def choose(weights: torch.Tensor, dice: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Picks a column of each row in proportion to its weight. Also returns each row's total.

    `dice` is `[rows, 2]`. One picks a block of columns and the other a column in it, which spares
    a running sum over the whole vocabulary.
    """
    blocks = in_blocks(weights)
    totals = blocks.sum(-1)
    block = _invert(totals, dice[:, :1])
    inside = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * blocks.shape[2] + _invert(inside, dice[:, 1:]), totals.sum(-1)


def _invert(weights: torch.Tensor, dice: torch.Tensor) -> torch.Tensor:
    # A parallel running sum can rise by a rounding error at a weight of zero.
    reached = weights.cumsum(-1).masked_fill_(weights == 0, 0)
    return (reached > dice * reached.amax(-1, keepdim=True)).to(torch.uint8).argmax(-1)
