import sys

import pytest

from tests.soak.run import Load, soak


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_short_soak_finds_nothing_wrong():
    # It ends before the warm-up does, so it sees only a gross leak, and may never fill the cache.
    load = Load(
        seconds=6,
        senders=6,
        updates_per_sender=2,
        pause_seconds=20,
        growth_mb=40,
        least_preemptions=0,
        warm_up_samples=10,
    )
    figures, faults = soak(load)
    assert faults == []
    assert figures["updates"] >= 12
    assert min(figures[kind] for kind in ("answered", "cancelled", "logprobs right")) > 20
