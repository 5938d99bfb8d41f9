import asyncio

import pytest
import torch

from rollout_grpc.core.errors import ConflictError, CorruptUpdateError, UnavailableError
from rollout_grpc.core.weights import AdapterSpec, Batch, Chunk, DType, Manifest, TensorSpec
from rollout_grpc.updates import commit_log, export
from rollout_grpc.updates.manager import WeightUpdates
from rollout_grpc.weights.store import WeightStore
from tests.support.models import tiny_model
from tests.support.weights import Commits, batch_of, holds, snapshot

ZERO_NORM = Manifest(tensors=(TensorSpec("model.norm.weight", DType.FLOAT32, (48,)),), partial=True)


class Rig:
    def __init__(self, seed=0):
        self.model, self.commits = tiny_model(seed=seed), Commits()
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


def test_a_sender_that_leaves_during_a_drain_changes_nothing_and_frees_the_lock(monkeypatch):
    monkeypatch.setattr(commit_log, "_LOCK_GRACE_SECONDS", 0.05)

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


def test_preparing_makes_the_checks_and_serves_nothing():
    async def run(rig):
        with pytest.raises(CorruptUpdateError):
            async with rig.weights.begin(ZERO_NORM) as update:
                await update.prepare()
        async with rig.weights.begin(ZERO_NORM) as update:
            await update.write(Batch(chunks=(Chunk(0, 0, memoryview(bytes(192))),)))
            await update.prepare()
            before = await rig.weights.describe(digests=True)
            assert not rig.changed
            await update.commit()
        assert rig.changed
        assert (await rig.weights.describe(digests=True)).tensors != before.tensors

    asyncio.run(run(Rig()))


def test_what_is_read_out_of_one_engine_is_served_by_another(monkeypatch):
    monkeypatch.setattr(export, "_BATCH_BYTES", 10_000)
    module = "model.layers.0.mlp.up_proj"
    factors = {"A": torch.rand(2, 48), "B": torch.rand(80, 2)}

    async def run(source, copy):
        async with source.weights.begin(Manifest(adapter=AdapterSpec("a", 0.5))) as update:
            await update.write(
                batch_of({f"{module}.lora_{f}.weight": t for f, t in factors.items()})
            )
            await update.commit()
        await source.push()
        for adapter in ("", "a"):
            read = await source.weights.export(adapter)
            async with copy.weights.begin(read.manifest) as update:
                async for batch in read.batches():
                    await update.write(batch)
                await update.commit()
            ours, theirs = (
                r.weights.describe(digests=True, adapter=adapter) for r in (source, copy)
            )
            assert await ours == await theirs
        assert holds(copy.model, snapshot(source.model))

        batches = (await source.weights.export()).batches()
        await anext(batches)
        await source.push()
        with pytest.raises(ConflictError):
            await anext(batches)

    asyncio.run(run(Rig(), Rig(seed=1)))
