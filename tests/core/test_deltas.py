import numpy as np
import pytest

from rollout_grpc.core.deltas import apply_delta, encode_delta
from rollout_grpc.core.errors import CorruptUpdateError


def decoded(code, base):
    words = base.copy()
    apply_delta(code, words)
    return words


@pytest.mark.parametrize("share", [0, 1e-4, 0.01, 0.3])
def test_a_delta_gives_back_every_bit(share):
    random = np.random.default_rng(0)
    base = random.integers(0, 1 << 16, 100_000, np.uint16)
    new = base ^ (random.random(len(base)) < share) * random.integers(1, 1 << 16, len(base), "u2")
    code = encode_delta(base, new)
    assert np.array_equal(decoded(code, base), new)
    assert len(code) <= 3.1 * (base != new).sum() + len(base) / 255 + 4


@pytest.mark.parametrize("gap", [0, 1, 254, 255, 256, 509, 510, 511])
def test_gaps_around_the_skip_code_are_exact(gap):
    base = np.zeros(2 * gap + 100, np.uint16)
    new = base.copy()
    new[[gap, 2 * gap + 1, -1]] = 7
    assert np.array_equal(decoded(encode_delta(base, new), base), new)


def test_a_dense_change_is_not_coded():
    assert encode_delta(np.zeros(1000, np.uint16), np.ones(1000, np.uint16)) is None


def test_any_bytes_decode_within_their_span_or_are_refused():
    random = np.random.default_rng(0)
    outcomes = set()
    for _ in range(2000):
        count = int(random.choice([0, 1, 2, 3, 2**32 - 1]))
        code = count.to_bytes(4, "little") + random.bytes(random.integers(12))
        words = np.zeros(302, np.uint16)
        try:
            apply_delta(code[: random.integers(20)], words[1:-1])
            outcomes.add("applied")
            assert np.count_nonzero(words) <= count
        except CorruptUpdateError:
            outcomes.add("refused")
            assert not words.any()
        assert words[0] == words[-1] == 0
    assert outcomes == {"applied", "refused"}
