"""A lossless code for the 16-bit words that differ between two buffers.

    count   uint32          how many words differ
    words   count x uint16  their new values
    gaps    uint8, the rest 0 to 254: skip so many words, then take the next new value;
                            255: skip 255 words

A changed word costs about three bytes. Decoding takes memory in proportion to the code's own
length, whatever it claims.
"""

import numpy as np
from numpy.typing import NDArray

from rollout_grpc.core.errors import CorruptUpdateError

Words = NDArray[np.uint16]

_SKIP = 255
_COUNT_BYTES = 4


def encode_delta(base: Words, new: Words) -> bytes | None:
    """Returns None if the code would not be clearly shorter than `new` itself."""
    changed = base != new
    if 3 * np.count_nonzero(changed) + _COUNT_BYTES > new.nbytes // 2:
        return None
    positions = np.flatnonzero(changed)
    skips, remainders = np.divmod(np.diff(positions, prepend=-1) - 1, _SKIP)
    gaps = np.full(len(positions) + int(skips.sum()), _SKIP, np.uint8)
    gaps[np.cumsum(skips + 1) - 1] = remainders
    count = len(positions).to_bytes(_COUNT_BYTES, "little")
    return count + new[positions].tobytes() + gaps.tobytes()


def apply_delta(code: bytes, words: Words) -> None:
    """Turns `words`, which hold the base, into the new buffer."""
    count = int.from_bytes(code[:_COUNT_BYTES], "little")
    gaps_start = _COUNT_BYTES + 2 * count
    if gaps_start > len(code):
        raise CorruptUpdateError(f"its {len(code):,} bytes cannot hold {count:,} changes")
    gaps = np.frombuffer(code, np.uint8, offset=gaps_start)
    if len(gaps) > len(words):
        raise CorruptUpdateError(f"it has {len(gaps):,} gaps for {len(words):,} words")
    takes = gaps != _SKIP
    ends = np.cumsum(gaps + takes, dtype=np.int64)
    if np.count_nonzero(takes) != count:
        raise CorruptUpdateError(f"it has {count:,} values for {takes.sum():,} places")
    if len(ends) and ends[-1] > len(words):
        raise CorruptUpdateError(f"it reaches word {ends[-1]:,} of {len(words):,}")
    words[ends[takes] - 1] = np.frombuffer(code, np.uint16, count, _COUNT_BYTES)
