"""Weights from a sender's GPU to that of a server in another process."""

import asyncio
import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout_client import InvalidRequestError, RolloutClient, WeightUpdate
from rollout_client.weights import batches
from rollout_client.weights import cuda_ipc as sender
from rollout_grpc.core.cuda_driver import DriverError, Gpu, GpuBytes
from rollout_grpc.core.weights import Chunk, DType, TensorSpec
from rollout_grpc.server.grpc import gpu_buffer
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.weights.receivers import StagingReceiver
from rollout_grpc.wire import cuda_ipc
from rollout_grpc.wire.chunks import batch_from_message
from tests.cluster.parts import assert_right, assert_serves, with_lora
from tests.support.models import save_checkpoint, tiny_model

FLAGS = ("--kv-cache-tokens", "4096")
SHAPE = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def models():
    return [tiny_model("qwen3", seed, **SHAPE) for seed in range(3)]


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    return save_checkpoint(models[0], tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(gpu, folder):
    with gpu.serving(folder, *FLAGS) as server:
        yield server


@pytest.fixture
def weights(gpu):
    """A model's tensors on the GPU. Those that it ties come twice."""
    return lambda model: {name: gpu.put(t) for name, t in model.state_dict().items()}


def test_weights_go_from_gpu_to_gpu(client, models, weights):
    for version in (1, 2):
        update = client.push_weights(weights(models[version]), policy_version=version)
        assert update.cuda_ipc
        assert update.bytes_received == sum(t.nbytes for t in models[1].state_dict().values())
        assert_serves(client, models[version], version)
        assert client.verify_weights(weights(models[version])) == version


def test_tensors_may_span_slots_and_lie_anywhere_in_any_dtype(client, models, weights, monkeypatch):
    # The sender fills so much of each slot.
    monkeypatch.setattr(batches, "cuda_ipc", type("Layout", (), {"SLOT_BYTES": 10_002}))
    source = weights(models[1])
    for index, (name, tensor) in enumerate(source.items()):
        forms = tensor, tensor.cpu(), tensor.double(), tensor.t().contiguous().t()
        source[name] = forms[index % 4]
    assert client.push_weights(source, policy_version=1).cuda_ipc
    assert client.verify_weights(models[1]) == 1


def test_samples_go_on_through_updates_under_the_weights_that_they_name(client, models, weights):
    client.push_weights(weights(models[0]), policy_version=0)
    done, prompt = threading.Event(), [5, 6, 7]

    def sample():
        samples = []
        while not done.is_set():
            samples += client.generate(prompt, n=4, max_tokens=32, ignore_eos=True)
        return samples

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            for version in (1, 2, 0, 1, 2):
                source = weights(models[version])
                client.push_weights(source, policy_version=version, in_flight="recompute")
        finally:
            done.set()
    for s in sampling.result():
        assert_right(models, prompt, s.token_ids, s.logprobs, s.policy_versions)


@pytest.mark.parametrize("level", [1, 2])
def test_an_update_reaches_a_sleeping_server(client, models, weights, level):
    client.sleep(level)
    assert client.push_weights(weights(models[level]), policy_version=level).cuda_ipc
    client.wake()
    assert_serves(client, models[level], level)


def test_adapters_deltas_and_the_connection_work_beside_it(client, models, weights):
    for version, options in enumerate([{"shared_memory": False}, {"delta": True}, {"delta": True}]):
        update = client.push_weights(weights(models[version]), policy_version=version, **options)
        assert not update.cuda_ipc
        assert_serves(client, models[version], version)
    adapted = with_lora(models[2])
    client.push_weights(adapted, adapter="lora", policy_version=7)
    assert_serves(client, adapted, 7, adapter="lora")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda offer: offer[:-2], "malformed"),
        (lambda offer: "00" * 64 + offer[128:], "cuIpcOpenMemHandle"),
        (lambda offer: offer[:128] + "00" * 16, "other memory"),
        (None, "bytes, not"),
    ],
)
def test_a_handle_that_is_no_good_costs_only_speed(
    client, models, weights, monkeypatch, caplog, spoil, reason
):
    opened = cuda_ipc.opened
    if spoil:
        monkeypatch.setattr(cuda_ipc, "opened", lambda gpu, offer: opened(gpu, spoil(offer)))
    else:  # The sender would write past the end of the buffer.
        monkeypatch.setattr(cuda_ipc, "SLOT_BYTES", 2 * cuda_ipc.SLOT_BYTES)
    sender._warn_once.cache_clear()
    for version in (1, 2):
        update = client.push_weights(weights(models[version]), policy_version=version)
        assert (update.shared_memory, update.cuda_ipc) == (True, False)
        assert_serves(client, models[version], version)
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("value", [0.5, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("way", ["to the gpu", "to the host", "cast", "split value"])
def test_bytes_from_a_gpu_are_checked_wherever_they_go(gpu, way, value):
    values = torch.rand(1000).bfloat16().index_fill(0, torch.tensor(700), value)
    sent, spare = gpu.put(values), torch.empty(1000, dtype=torch.bfloat16)
    spare = spare if way == "to the host" else gpu.put(spare.float() if way == "cast" else spare)
    spec, cut = TensorSpec("w", DType.BFLOAT16, (1000,)), 1000 + (way == "split value")
    receiver = StagingReceiver(spec, spare.dtype, lambda: spare, lambda _: None)
    with contextlib.nullcontext() if value == 0.5 else pytest.raises(InvalidRequestError):
        for start, size in ((0, cut), (cut, 2000 - cut)):
            source = GpuBytes(Gpu(0), sent.data_ptr() + start, size)
            receiver.write(Chunk(0, start, memoryview(b""), on_gpu=source))
        assert spare.cpu().bfloat16().equal(values)


def test_a_failed_updates_buffer_is_freed_after_a_while(gpu, monkeypatch):
    monkeypatch.setattr(gpu_buffer, "LINGER_SECONDS", 0)

    async def fail_once():
        buffers = gpu_buffer.GpuBuffers()
        async with buffers.lend(Gpu(0)) as failed:
            address = failed.memory.address
        assert Gpu(0).bytes_from(address) >= 4 * cuda_ipc.SLOT_BYTES
        await buffers._freeing
        with pytest.raises(DriverError):
            Gpu(0).bytes_from(address)
        async with buffers.lend(Gpu(0)) as later:
            assert later.offer
            await later.free()

    asyncio.run(fail_once())


def test_an_update_that_fails_on_the_gpu_changes_nothing(gpu, folder, models, weights):
    with gpu.serving(folder, *FLAGS) as server, RolloutClient(server.address, timeout=60) as client:
        source = weights(models[1])
        source["model.norm.weight"][3] = torch.nan
        with pytest.raises(InvalidRequestError, match=r"model\.norm\.weight.* not finite"):
            client.push_weights(source)
        assert_serves(client, models[0], 0)
        # The failed update's buffer still waits for its sender to let go.
        assert not client.push_weights(weights(models[1])).cuda_ipc
        assert_serves(client, models[1], 1)


def test_an_update_goes_in_place_too(gpu, folder, models, weights):
    with (
        gpu.serving(folder, *FLAGS, "--in-place-updates") as server,
        RolloutClient(server.address, timeout=60) as client,
    ):
        for version in (1, 2):
            assert client.push_weights(weights(models[version])).cuda_ipc
            assert_serves(client, models[version], version)
            client.sleep(2)


@pytest.mark.parametrize(
    ("slot", "chunks", "reason"),
    [
        (None, [{"size": 4}], "no slot of a GPU buffer"),
        (64, [{"size": 60}, {"size": 8}], "68 bytes or more"),
        (64, [{"size": 2**32 - 1}], "a slot has 64"),
        (64, [{"size": 4, "checksum": 0}], "no checksum"),
        (64, [{"size": 4, "delta_span": 8}], "no delta_span"),
    ],
)
def test_a_chunk_must_lie_within_its_slot(slot, chunks, reason):
    batch = pb.WeightBatch(slot=0, chunks=[pb.BatchedChunk(on_gpu=True, **c) for c in chunks])
    with pytest.raises(InvalidRequestError, match=reason):
        batch_from_message(batch, memoryview(b""), slot and GpuBytes(Gpu(0), 4096, slot))


def test_a_reply_that_was_pickled_without_the_later_fields_opens_whole():
    update = WeightUpdate(policy_version=3, bytes_received=8, stall_seconds=0.5, adapter="a")
    earlier = WeightUpdate.__new__(WeightUpdate)
    earlier.__setstate__([3, 8, 0.5, False, 0, "a"])
    assert pickle.loads(pickle.dumps(earlier)) == update
