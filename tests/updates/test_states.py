"""The state of a real engine's weights, through updates in place, failures and the deeper sleep."""

import asyncio
import contextlib

import pytest

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import CorruptUpdateError, PreconditionError
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.core.weights import Batch, DType, Manifest
from rollout_grpc.engine.changes import WeightsState
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.local_backend import LocalBackend
from tests.support.models import oracle_logprobs, tiny_model
from tests.support.weights import batch_of, snapshot

NEW = tiny_model(seed=1)
WHOLE = batch_of(snapshot(NEW))
SLOW_SENDER_SECONDS = 0.1


async def score(backend):
    pieces = backend.score(ScoreRequest(token_ids=(1, 2, 3, 4)))
    return [position.logprob async for piece in pieces for position in piece.positions]


@contextlib.asynccontextmanager
async def half_sent(backend):
    async with backend.weights.begin(Manifest(tensors=WHOLE.tensors)) as update:
        await update.write(Batch(chunks=WHOLE.chunks[:5]))
        yield update


async def finish(backend, update):
    await update.write(Batch(chunks=WHOLE.chunks[5:]))
    reply = await update.commit()
    assert backend._engine.weights_state is WeightsState.SERVED
    assert await score(backend) == pytest.approx(oracle_logprobs(NEW, [1], [2, 3, 4]), abs=1e-3)
    assert all(tensor.digest for tensor in (await backend.weights.describe(digests=True)).tensors)
    return reply


async def assert_unusable(backend, state):
    """Nothing reads the tensors, and no update builds on them."""
    assert not any(t.digest for t in (await backend.weights.describe(digests=True)).tensors)
    with pytest.raises(PreconditionError, match="no usable weights"):
        await backend.weights.export()
    if state is not WeightsState.OVERWRITING:
        with pytest.raises(PreconditionError, match="needs all"):
            async with backend.weights.begin(Manifest(partial=True)):
                pass
    await backend.reset_prefix_cache()  # The engine has now heard of any failure.
    assert backend._engine.weights_state is state
    assert (await backend.info()).needs_weights


def test_only_a_whole_update_leads_back_from_each_state(model_folder):
    async def run(backend):
        async with half_sent(backend) as update:
            await assert_unusable(backend, WeightsState.OVERWRITING)
            await asyncio.sleep(SLOW_SENDER_SECONDS)
            assert (await finish(backend, update)).stall_seconds >= SLOW_SENDER_SECONDS

        with pytest.raises(CorruptUpdateError, match="written in place"):
            async with half_sent(backend) as update:
                await update.commit()
        await assert_unusable(backend, WeightsState.SPOILED)
        with pytest.raises(PreconditionError, match="written in place"):
            await score(backend)
        async with half_sent(backend) as update:
            await finish(backend, update)

        await backend.sleep(SleepLevel.WEIGHTS)
        async with half_sent(backend):
            pass  # It had nothing to spoil.
        await assert_unusable(backend, WeightsState.FREED)
        async with half_sent(backend) as update:
            await finish(backend, update)

    async def serve():
        options = EngineOptions(
            model=model_folder, dtype=DType.FLOAT32, portable=True, in_place_updates=True
        )
        backend = LocalBackend.start(options, lambda _: None)
        async with asyncio.timeout(60):
            try:
                await run(backend)
            finally:
                await backend.close()

    asyncio.run(serve())
