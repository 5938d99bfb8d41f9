import sys

import pytest
import torch
import transformers

from rollout_grpc.weights.memory import DeviceMemory, HostMemory, InPlaceMemory
from rollout_grpc.weights.store import WeightStore
from rollout_grpc.weights.tensors import all_finite, bytes_of
from tests.support.models import tiny_model
from tests.support.programs import run
from tests.support.weights import holds, snapshot

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
MEGABYTES_AT_EACH_STAGE = """
import psutil, torch
from rollout_grpc.weights.memory import HostMemory

def report():
    print(psutil.Process().memory_info().rss / 2**20)

holders = [[torch.ones(10 << 20)] for _ in range(2)]
report()
memory = HostMemory(holders)
report()
for index in range(2):
    memory.spare(index).fill_(2)
report()
memory.release_spares()
report()
"""


def test_the_store_owns_aligned_weights_and_keeps_them_tied(tmp_path):
    original = tiny_model()
    original.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    store = WeightStore(model)
    with open(tmp_path / "model.safetensors", "r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))

    assert holds(model, snapshot(original))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(p.is_contiguous() and p.data_ptr() % 64 == 0 for p in model.parameters())
    assert store.nbytes == sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize(
    ("kind", "device"), [(HostMemory, "cpu"), *((DeviceMemory, device) for device in DEVICES)]
)
def test_swaps_and_releases_touch_only_what_they_should(kind, device):
    generator = torch.Generator().manual_seed(0)
    sizes = [3000, 1, 0, 1024, 5000, 17, 2048]
    expected = [torch.rand(size, generator=generator) for size in sizes]
    served = [torch.nn.Parameter(tensor.to(device, copy=True)) for tensor in expected]
    memory = kind([[parameter] for parameter in served])
    for _ in range(50):
        chosen = (torch.rand(len(sizes), generator=generator) < 0.5).nonzero()[:, 0].tolist()
        staged = {i: memory.spare(i).uniform_(generator=generator).clone() for i in chosen}
        if torch.rand(1, generator=generator) < 0.5:
            memory.release_spares()
        else:
            memory.prepare_swap(chosen)
            memory.swap(chosen)
            expected = [staged.get(i, tensor) for i, tensor in enumerate(expected)]
        assert all(torch.equal(a.cpu(), b) for a, b in zip(served, expected, strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count released pages longer")
def test_spares_cost_memory_only_between_a_write_and_a_release():
    """In a new process, since what malloc gives back depends on all that ran before."""
    output = run([sys.executable, "-c", MEGABYTES_AT_EACH_STAGE])
    start, built, written, released = map(float, output.split())
    assert built - start < 20
    assert 60 < written - start < 100
    assert released - start < 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_finite_check_agrees_with_torch_at_every_edge(dtype):
    largest = torch.finfo(dtype).max
    for value in (0.0, 1e-40, largest, torch.inf, torch.nan):
        for sign in (1, -1):
            tensor = torch.tensor([1, value, -1], dtype=dtype).copysign(torch.tensor(sign))
            assert all_finite(bytes_of(tensor), dtype) == bool(tensor.isfinite().all())


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_a_devices_weights_are_freed_and_come_back_tied(device, in_place):
    holders = [[torch.nn.Parameter(torch.ones(64, 32, device=device)) for _ in range(2)]]
    memory = DeviceMemory(holders)
    memory = InPlaceMemory(holders, memory) if in_place else memory
    memory.release_all()
    assert [(t.shape, t.untyped_storage().nbytes()) for t in holders[0]] == [((64, 32), 4)] * 2
    new = torch.rand(64, 32)
    memory.spare(0).copy_(new)
    memory.prepare_swap([0])
    memory.swap([0])
    assert all(tensor.cpu().equal(new) for tensor in holders[0])
    assert len({tensor.data_ptr() for tensor in holders[0]}) == 1
