import asyncio
import time
from array import array

import pytest

from rollout_grpc.core.errors import ServerError
from rollout_grpc.core.generation import FinishReason
from rollout_grpc.engine.output_queue import CAPACITY, PIECE_NUMBERS, OutputQueue, Pacer
from rollout_grpc.engine.outputs import SampleOutput, ScoreOutput


def token(index, token_id, numbers=3, **fields):
    ids, logprobs, versions = array("q", [token_id]), array("f", [-1]), array("Q", [token_id])
    return SampleOutput(index, None, (), ids, logprobs, versions, numbers=numbers, **fields)


def test_a_caller_falls_behind_when_its_queue_fills_and_not_when_it_last_read():
    async def check():
        queue, changes = OutputQueue(Pacer()), []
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


def test_the_pieces_that_a_reader_is_behind_on_are_joined_and_an_error_comes_last():
    async def check():
        queue = OutputQueue(Pacer())
        for step in range(3):
            queue.deliver(token(0, step, text="a"))
            queue.deliver(token(1, step, text="b"))
        first = (await queue.receive()).to_piece()
        queue.deliver(token(0, 3))
        queue.deliver(token(1, 3, finish_reason=FinishReason.STOP, prompt_tokens=9))
        queue.deliver(ServerError("late"))
        second, third = [(await queue.receive()).to_piece() for _ in range(2)]
        assert (first.token_ids, first.policy_versions, first.text) == ((0, 1, 2), (0, 1, 2), "aaa")
        assert (second.index, second.token_ids, second.prompt_tokens) == (1, (0, 1, 2, 3), 9)
        assert (second.finish_reason, third.token_ids) == (FinishReason.STOP, (3,))
        with pytest.raises(ServerError, match="late"):
            await queue.receive()

    asyncio.run(check())


def test_a_joined_piece_has_a_bounded_size():
    async def check():
        queue = OutputQueue(Pacer())
        for step in range(6):
            queue.deliver(token(0, step, PIECE_NUMBERS // 2))
        pieces = [list((await queue.receive()).token_ids) for _ in range(3)]
        assert pieces == [[0, 1], [2, 3], [4, 5]]

    asyncio.run(check())


def test_under_load_a_stream_waits_its_turn_but_its_first_and_last_pieces_do_not():
    async def check():
        pacer = Pacer()
        while pacer.book() < 60:
            pass
        queue = OutputQueue(pacer)
        queue.deliver(token(0, 0))
        assert list((await queue.receive()).token_ids) == [0]
        queue.deliver(token(0, 1))
        reading = asyncio.create_task(queue.receive())
        await asyncio.sleep(0.01)
        queue.deliver(token(0, 2, finish_reason=FinishReason.STOP))
        assert list((await asyncio.wait_for(reading, 30)).token_ids) == [1, 2]

    asyncio.run(check())
