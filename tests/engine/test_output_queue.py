import asyncio
import time

import pytest

from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.core.generation import GenerateRequest, SamplingParams
from rollout_grpc.engine.output_queue import CAPACITY, MAX_WAIT_SECONDS, OutputQueue, Pacer
from rollout_grpc.engine.outputs import ScoreOutput
from tests.support.engines import Reader

STREAM = GenerateRequest(
    prompt_token_ids=(1, 2),
    sampling=SamplingParams(max_tokens=20, seed=0, ignore_eos=True),
    stream=True,
)


async def waiting(reader):
    """A task that has had its turn to ask for the next piece."""
    task = asyncio.create_task(reader.queue.receive())
    await asyncio.sleep(0.01)
    return task


def test_a_caller_falls_behind_when_its_queue_fills_and_not_when_it_last_read():
    async def check():
        queue, changes = OutputQueue(), []
        queue.on_change = lambda: changes.append(queue.full_since is not None)
        await asyncio.sleep(0.02)
        before = time.monotonic()
        queue.deliver(ScoreOutput([], [], [], 0, CAPACITY))
        since = queue.full_since
        queue.deliver(ScoreOutput([], [], [], 0, 0))
        assert queue.full_since == since >= before
        await queue.receive()
        await queue.receive()
        assert (queue.full_since, changes) == (None, [True, False])

    asyncio.run(check())


def test_the_tokens_that_a_reader_is_behind_on_come_as_one_piece_even_in_a_pause(engine):
    async def check():
        whole = engine.generate([1, 2], max_tokens=20, seed=0)
        reader = Reader(engine, STREAM)
        engine.step(6)
        engine.engine.pause(60)
        outputs = [await reader.queue.receive()]
        for _ in range(3):
            task = await waiting(reader)
            engine.step()
            outputs.append(await task)
            engine.engine.pause(0)
        engine.finish()
        pieces = [output.to_piece() for output in (*outputs, await reader.queue.receive())]
        assert [len(piece.token_ids) for piece in pieces] == [1, 5, 1, 1, 12]
        assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
        assert "".join(piece.text for piece in pieces) == whole.text

    asyncio.run(check())


def test_a_stream_that_fails_gets_its_tokens_before_the_error(engine):
    async def check():
        reader = Reader(engine, STREAM)
        engine.step(6)
        engine.engine.refuse("No weights.")
        engine.step()
        assert [len((await reader.queue.receive()).token_ids) for _ in range(2)] == [1, 5]
        with pytest.raises(PreconditionError, match="No weights"):
            await reader.queue.receive()

    asyncio.run(check())


def test_a_flood_of_pieces_delays_later_streams_by_a_bounded_time():
    pacer = Pacer()
    turns = [pacer.book() - time.monotonic() for _ in range(20_000)]
    assert MAX_WAIT_SECONDS / 2 < max(turns) <= MAX_WAIT_SECONDS


def test_under_load_a_stream_waits_its_turn_but_its_first_and_last_pieces_do_not(engine):
    async def check():
        pacer = Pacer()
        pacer.book = lambda: time.monotonic() + 100
        reader = Reader(engine, STREAM, pacer)
        engine.step()
        assert len((await reader.queue.receive()).token_ids) == 1
        task = await waiting(reader)
        engine.finish()
        assert len((await asyncio.wait_for(task, 30)).token_ids) == 19

    asyncio.run(check())
