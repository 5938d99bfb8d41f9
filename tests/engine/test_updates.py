import asyncio

import pytest

from rollout_grpc.core.errors import ConflictError, UnavailableError
from rollout_grpc.core.weights import Batch, Chunk, DType, Manifest, TensorSpec
from rollout_grpc.engine import ledger
from rollout_grpc.engine.updates import WeightUpdates
from rollout_grpc.weights.store import WeightStore
from tests.support.models import tiny_model
from tests.support.weights import Commits

ZERO_NORM = Manifest(tensors=(TensorSpec("model.norm.weight", DType.FLOAT32, (48,)),), partial=True)


class Rig:
    def __init__(self):
        self.model, self.commits = tiny_model(), Commits()
        self.weights = WeightUpdates(WeightStore(self.model), self.commits)

    async def push(self):
        async with self.weights.begin(ZERO_NORM) as update:
            await update.write(Batch(chunks=(Chunk(0, 0, memoryview(bytes(192))),)))
            return await update.commit()

    async def held_push(self):
        self.commits.hold = True
        task = asyncio.create_task(self.push())
        async with asyncio.timeout(10):
            while not self.commits.held:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        self.commits.hold = False
        return task, self.commits.held.pop()

    @property
    def changed(self):
        return not self.model.model.norm.weight.any()


def test_a_sender_that_leaves_during_a_drain_changes_nothing_and_frees_the_turn(monkeypatch):
    monkeypatch.setattr(ledger, "_TURN_GRACE_SECONDS", 0.05)

    async def run(rig):
        task, commit = await rig.held_push()
        with pytest.raises(ConflictError):
            await rig.push()
        task.cancel()
        await asyncio.wait([task])
        commit.run()
        assert commit.future.cancelled()
        assert not rig.changed
        assert (await rig.push()).policy_version == 1
        assert rig.changed

    asyncio.run(run(Rig()))


def test_digests_wait_for_a_commit_and_name_its_version():
    async def run(rig):
        before = await rig.weights.describe(digests=True)
        task, commit = await rig.held_push()
        described = asyncio.create_task(rig.weights.describe(digests=True))
        assert (await rig.weights.describe(digests=False)).policy_version == 0
        commit.run()
        after = await described
        assert after.policy_version == (await task).policy_version == 1
        assert [t.name for t in set(after.tensors) - set(before.tensors)] == ["model.norm.weight"]

    asyncio.run(run(Rig()))


def test_closing_ends_a_waiting_commit_and_refuses_more():
    async def run(rig):
        task, _ = await rig.held_push()
        await rig.weights.close()
        for attempt in (task, rig.push()):
            with pytest.raises(UnavailableError):
                await attempt
        assert not rig.changed

    asyncio.run(run(Rig()))
