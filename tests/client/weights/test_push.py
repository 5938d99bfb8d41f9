import asyncio
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

from rollout_client import (
    AsyncRolloutClient,
    ConflictError,
    DeadlineExceededError,
    InvalidRequestError,
    PreconditionError,
    RolloutClient,
)
from rollout_grpc.wire.shared_memory import Ring
from tests.support.models import tiny_model
from tests.support.servers import wait_until
from tests.support.weights import holds, snapshot, weights_server

NORM = "model.norm.weight"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")


def large(seed, dtype=torch.float32, count=4):
    """Several times the ring, in tensors that end inside a chunk."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {f"w{i}": torch.rand(1_300_003 * i, generator=generator) for i in range(1, count + 1)}
    return torch.nn.ParameterDict(tensors).to(dtype).requires_grad_(False)


def nudge(model, share):
    for tensor in model.parameters():
        tensor[torch.rand(len(tensor)) < share] += 1


@pytest.mark.parametrize("shared_memory", [pytest.param(True, marks=needs_linux), False])
def test_a_large_update_arrives_without_a_second_copy_in_the_sender(shared_memory):
    with weights_server(large(0, count=6)) as served:
        new = large(1, count=6)
        served.client.push_weights(large(2, count=6))
        tracemalloc.start()
        update = served.client.push_weights(new, shared_memory=shared_memory)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert holds(served.model, snapshot(new))
        assert (update.shared_memory, update.delta_tensors) == (shared_memory, 0)
        assert peak < update.bytes_received * 0.5  # The messages under way, at both ends.


@needs_linux
@pytest.mark.parametrize("side", ["create", "attach"])
def test_without_shared_memory_the_connection_is_used(served, monkeypatch, side):
    names = []
    monkeypatch.setattr(Ring, side, lambda *name: names.extend(name))
    assert not served.client.push_weights(tiny_model(seed=1)).shared_memory
    assert holds(served.model, snapshot(tiny_model(seed=1)))
    with pytest.raises(PreconditionError, match="/dev/shm"):
        served.client.push_weights(tiny_model(), shared_memory=True)
    wait_until(lambda: not any(Path("/dev/shm", name).exists() for name in names))


@needs_linux
def test_the_sender_cannot_change_served_weights_through_the_ring(served, monkeypatch):
    rings, attach = [], Ring.attach
    monkeypatch.setattr(Ring, "attach", lambda name: rings.append(attach(name)) or rings[0])
    assert served.client.push_weights(tiny_model(seed=1)).shared_memory
    rings[0].slot(0)[:] = bytes(len(rings[0].slot(0)))
    assert holds(served.model, snapshot(tiny_model(seed=1)))


def test_deltas_are_small_and_exact_and_fall_back_when_the_base_differs():
    trainer = large(1)
    with weights_server(large(0, torch.bfloat16)) as served:

        def push(**options):
            update = served.client.push_weights(trainer, **{"shared_memory": False} | options)
            assert holds(served.model, snapshot(trainer))
            return update.delta_tensors, update.bytes_received / 26_000_060

        assert push() == (0, 1)
        nudge(trainer, 0.01)
        assert push() == (4, pytest.approx(0.0155, abs=0.001))
        assert push() == (4, pytest.approx(0, abs=1e-4))

        with RolloutClient(served.address) as other:
            other.push_weights({"w1": -trainer["w1"]}, partial=True)
        assert push() == (3, pytest.approx(0.1, abs=1e-4))

        trainer["w4"][-1] = torch.nan
        trainer["w2"][0] += 1
        with pytest.raises(InvalidRequestError, match="'w4' is not finite"):
            push()
        trainer["w4"][-1] = 0
        assert push() == (2, pytest.approx(0.6, abs=1e-4))

        nudge(trainer, 0.9)
        assert push() == (4, pytest.approx(1, abs=1e-4))
        assert push(delta=True, shared_memory=None) == (4, pytest.approx(0, abs=1e-4))
        assert push(delta=False) == push() == (0, 1)


def test_the_smaller_dtype_travels(served):
    model = tiny_model(seed=1).bfloat16()
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert served.client.push_weights(model).bytes_received == size
    assert holds(served.model, snapshot(model))


def test_a_value_too_large_for_the_served_dtype_is_refused():
    with weights_server(tiny_model().half()) as served:
        with pytest.raises(InvalidRequestError, match=f"'{NORM}' is not finite.* 65504"):
            served.client.push_weights(snapshot(tiny_model(seed=1)) | {NORM: torch.ones(48) * 1e6})
        assert holds(served.model, snapshot(tiny_model()))


def test_options_reach_the_commit_and_partial_updates_add_up(served):
    expected, new = snapshot(served.model), snapshot(tiny_model(seed=1))
    names = [NORM, "model.layers.0.mlp.up_proj.weight", NORM, NORM]
    modes = ["keep", "recompute", "drain", "abort"]
    for name, mode, version in zip(names, modes, [7, 7, 0, 2**64 - 1], strict=True):
        expected[name] = new[name] = new[name] * 2
        update = served.client.push_weights(
            {name: new[name]}, partial=True, in_flight=mode, policy_version=version
        )
        assert update.policy_version == version
        assert holds(served.model, expected)
    assert served.commits.modes == modes
    for option in ({"in_flight": "kep"}, {"policy_version": -1}, {"delta": "no"}):
        with pytest.raises(InvalidRequestError, match=next(iter(option))):
            served.client.push_weights(new, **option)


def test_the_sources_own_error_comes_through_and_changes_nothing(served):
    def pairs():
        yield from tiny_model(seed=1).named_parameters()
        raise MemoryError("in the trainer")

    with pytest.raises(MemoryError, match="in the trainer"):
        served.client.push_weights(pairs())
    assert holds(served.model, snapshot(tiny_model()))
    assert served.client.push_weights(tiny_model()).policy_version == 1


def test_a_second_sender_is_told_before_its_source_is_touched(served):
    second = tiny_model(seed=2).named_parameters()

    def first():
        with pytest.raises(ConflictError, match="Another weight update"):
            served.client.push_weights(second)
        yield from tiny_model(seed=1).named_parameters()

    served.client.push_weights(first())
    assert holds(served.model, snapshot(tiny_model(seed=1)))
    assert served.client.push_weights(second).policy_version == 2


def test_a_commit_that_times_out_or_is_cancelled_is_withdrawn(served):
    served.commits.hold = True
    with pytest.raises(DeadlineExceededError, match=f"{served.address} .* committing"):
        served.client.push_weights(tiny_model(seed=1), timeout=4)
    wait_until(served.commits.held.pop().future.cancelled)

    async def run():
        async with AsyncRolloutClient(served.address) as client:
            task = asyncio.create_task(client.push_weights(tiny_model(seed=1)))
            (commit,) = await asyncio.to_thread(wait_until, lambda: served.commits.held)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(wait_until, commit.future.cancelled)
            assert await client.verify_weights(tiny_model()) == 0
            served.commits.hold = False
            assert (await client.push_weights(tiny_model(seed=1))).policy_version == 1

    asyncio.run(run())
