"""Where an update is staged, and what a GPU gets back."""

import gc

import pytest
import torch

from rollout_client import RolloutClient
from rollout_grpc.core.cuda_driver import Gpu
from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.weights import InFlight, Manifest
from rollout_grpc.engine.build import _room_on_gpu
from rollout_grpc.engine.changes import WeightsState
from rollout_grpc.updates.staged import StagedWeights
from rollout_grpc.weights.cuda_memory import CudaMemory
from tests.support.engines import SteppedEngine
from tests.support.faulty import lose_the_gpu
from tests.support.models import save_checkpoint, tiny_model
from tests.support.servers import running_server

GB = 10**9


@pytest.fixture
def fused(gpu):
    """Three tensors of 3 KiB that are views of one buffer, and their memory."""
    buffer = gpu.put(torch.zeros(3, 768))
    return buffer, CudaMemory([[row] for row in buffer])


def update(memory, values):
    places = [memory.spare(index).copy_(row).is_cuda for index, row in enumerate(values)]
    memory.prepare_swap(range(3))
    return places


@pytest.mark.parametrize("room", [0, 1, 3])
def test_what_the_gpu_has_no_room_for_is_staged_in_pinned_pages(fused, room, monkeypatch):
    buffer, memory = fused
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * 3072 * room, GB))
    pinned, pin, unpin = {}, Gpu.pin, Gpu.unpin
    monkeypatch.setattr(Gpu, "pin", lambda g, at, n: (pin(g, at, n), pinned.update({at: n})))
    monkeypatch.setattr(Gpu, "unpin", lambda g, at: (unpin(g, at), pinned.pop(at)))
    address = buffer.data_ptr()
    for _ in range(2):
        before, values = buffer.cpu(), torch.rand(3, 768)
        assert update(memory, values) == [True] * room + [False] * (3 - room)
        assert buffer.cpu().equal(before)
        memory.swap(range(3))
        assert (buffer.cpu().equal(values), buffer.data_ptr()) == (True, address)
        assert len(pinned) == 3 - room
    memory.release_spares()
    assert not pinned


def test_a_fused_buffer_is_freed_in_sleep_and_filled_with_no_second_copy(fused):
    buffer, memory = fused
    for _ in range(2):
        memory.release_all()
        assert buffer.untyped_storage().nbytes() == 0
    values = torch.rand(3, 768)
    update(memory, values)
    assert memory.spare(1).data_ptr() == buffer[1].data_ptr()
    memory.swap(range(3))
    assert buffer.cpu().equal(values)
    assert memory.spare(1).data_ptr() != buffer[1].data_ptr()


def test_the_cache_gets_what_the_weights_and_a_step_leave_of_the_share(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (44 * GB, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 16 * GB)
    device = torch.device("cuda", 0)
    assert _room_on_gpu(device, 0.5, 1, 2 * GB) == 22 * GB
    assert _room_on_gpu(device, 1, 0.25, 2 * GB) == 2 * GB
    with pytest.raises(StartupError, match=r"72\.0 GB of cuda:0, but only 60\.0 GB is free"):
        _room_on_gpu(device, 0.9, 1, 2 * GB)
    with pytest.raises(StartupError, match="nothing for the cache"):
        _room_on_gpu(device, 0.2, 1, 2 * GB)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU to itself.")
def test_a_server_keeps_to_its_share_and_gives_it_back_in_sleep(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 32_768, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    model = tiny_model("qwen3", initializer_range=0.02, **sizes, **heads).bfloat16().cuda()
    weights, folder = model.get_memory_footprint(), save_checkpoint(model, tmp_path)
    gc.collect()
    torch.cuda.empty_cache()
    start, total = torch.cuda.mem_get_info()
    share = min(0.5, 12 * GB / total)

    def taken():
        torch.cuda.empty_cache()
        return start - torch.cuda.mem_get_info()[0]

    flags = ("--dtype", "bfloat16", "--gpu-memory-utilization", share)
    with (
        running_server(folder, *flags) as server,
        RolloutClient(server.address, timeout=60) as client,
    ):
        client.generate([5, 6, 7], max_tokens=4)
        awake = taken()
        assert 0.8 * share * total < awake < share * total + 1.5 * GB  # CUDA's own is not counted.
        assert client.push_weights(model).cuda_ipc
        assert taken() < awake + weights / 2
        client.sleep(1)
        dozing = taken()
        assert dozing < weights + 2 * GB
        client.sleep(2)
        assert taken() < dozing - 0.9 * weights
        client.push_weights(model)
        assert len(client.generate([5, 6, 7], max_tokens=4, ignore_eos=True)[0].token_ids) == 4


def abandon_an_update(engine):
    StagedWeights(engine.parts.store, engine.engine, Manifest()).abandon()


def test_weights_that_are_spoiled_in_place_keep_their_addresses(model_folder, monkeypatch):
    engine = SteppedEngine(model_folder, device="cpu", portable=True)
    monkeypatch.setattr(engine.parts.store, "release_all", pytest.fail)
    engine.engine.suspend(InFlight.KEEP)
    engine.step()
    abandon_an_update(engine)
    engine.step()
    assert engine.engine.weights_state is WeightsState.SPOILED


def test_an_update_that_loses_the_gpu_ends_an_idle_engine(model_folder, monkeypatch):
    engine = SteppedEngine(model_folder, device="cpu", portable=True)
    with pytest.raises(RuntimeError):
        lose_the_gpu(monkeypatch.setattr)
    abandon_an_update(engine)
    with pytest.raises(RuntimeError, match="can no longer use its GPU"):
        engine.step()
