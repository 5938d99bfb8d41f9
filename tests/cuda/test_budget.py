"""How a GPU's memory and steps are sized."""

import pytest
import torch

from rollout_grpc.core.errors import StartupError
from tests.support.engines import SteppedEngine

MB = 10**6


@pytest.fixture
def start(gpu, model_folder, monkeypatch):
    """On a card of 400 MB, of which the model holds 10 and 200 are free."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (200 * MB, 400 * MB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda *_: 10 * MB)
    usual = {"device": "cuda", "portable": True, "kv_cache_tokens": None}
    return lambda **options: SteppedEngine(model_folder, **usual, **options)


def cache_bytes(engine):
    return engine.scheduler.cache.capacity * 256


def test_the_default_is_a_quarter_of_free_memory_and_steps_of_thousands_of_tokens(start):
    engine = start()
    assert cache_bytes(engine) == pytest.approx(50 * MB, abs=256)
    assert "raise it with --gpu-memory-utilization" in engine.parts.description
    calls = [engine.start([first] * 400, max_tokens=1) for first in range(3)]
    engine.step()
    assert [len(call.token_ids) for call in calls] == [1] * 3


def test_the_cache_gets_what_the_model_and_a_step_leave_of_the_share(start):
    engine = start(gpu_memory_utilization=0.5)
    assert 140 * MB < cache_bytes(engine) < 160 * MB
    assert "--gpu-memory-utilization" not in engine.parts.description
    with pytest.raises(StartupError, match=r"0\.4 GB of cuda:0, but only 0\.2 GB is free"):
        start(gpu_memory_utilization=0.9)
