"""No call holds up the others, or takes memory without a bound."""

import asyncio
import gc
import sys
import tracemalloc

import pytest
import torch

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import PreconditionError, ServerError
from rollout_grpc.core.generation import GenerateRequest, SamplingParams
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.core.weights import InFlight
from rollout_grpc.engine import changes
from rollout_grpc.ops.kv_cache import KVCache
from rollout_grpc.tokenization.detokenizer import Detokenizer
from tests.support.engines import Reader, SteppedEngine
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model

both_runners = pytest.mark.parametrize("runner", ["flat", "native"])
LONG = {"max_position_embeddings": 16_384, "num_hidden_layers": 1}


def tokens(count):
    return [7 * i % 251 for i in range(count)]


def is_right(call, model):
    right = oracle_logprobs(model, call.prompt, call.token_ids)
    return call.logprobs == pytest.approx(right, abs=1e-3)


@pytest.fixture(scope="module")
def long_model():
    return tiny_model(**LONG)


@pytest.fixture(scope="module")
def long_folder(long_model, tmp_path_factory):
    return save_checkpoint(long_model, tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    model = tiny_model(vocab_size=152_000, hidden_size=12, **LONG)
    return save_checkpoint(model, tmp_path_factory.mktemp("wide"))


@both_runners
@pytest.mark.parametrize("paused", [False, True], ids=["running", "paused"])
@pytest.mark.parametrize("in_flight", InFlight)
def test_a_long_prompt_ends_though_updates_come_faster_than_its_prefill(
    long_folder, long_model, runner, in_flight, paused
):
    engine = SteppedEngine(long_folder, runner=runner, kv_cache_tokens=16_384, max_sequences=8)
    long, short = engine.start(tokens(4000), n=2, max_tokens=3), engine.start([9], max_tokens=3)
    for _ in range(6):
        engine.step(4)
        engine.engine.pause(60 * paused)
        commit = engine.commit(long_model, in_flight)
        while not commit.done():
            engine.step()
        engine.engine.pause(0)
    assert len(short.token_ids) == 3
    ended = [len(piece.token_ids) for piece in long.results if piece.finish_reason]
    assert ended == [1 if in_flight is InFlight.ABORT else 3] * 2


@both_runners
def test_a_long_prompt_ends_though_the_prefix_cache_is_reset_again_and_again(folder, old, runner):
    engine = SteppedEngine(folder, runner=runner, max_step_tokens=20, max_sequences=2)
    call = engine.start(tokens(400), max_tokens=3)
    for _ in range(4):
        engine.step(10)
        engine.engine.reset_prefix_cache()
    assert (len(call.token_ids), is_right(call, old)) == (3, True)


@both_runners
@pytest.mark.parametrize("kind", ["scoring", "prompt"])
def test_a_short_call_does_not_wait_for_a_long_one(long_folder, long_model, runner, kind):
    engine = SteppedEngine(long_folder, runner=runner, kv_cache_tokens=32_768)
    long = (
        engine.start_scoring(tokens(12_000)) if kind == "scoring" else engine.start(tokens(12_000))
    )
    engine.step(2)
    short = engine.start(tokens(5), max_tokens=1)
    engine.step(2)
    assert len(short.token_ids) == 1
    assert is_right(short, long_model)
    assert long.jobs[0].computed < 4000


def test_a_prompt_gets_its_share_of_a_step_that_decoding_could_fill(folder):
    engine = SteppedEngine(folder, max_step_tokens=16)
    engine.start([1], n=16, max_tokens=400)
    engine.step(4)
    late = engine.start(tokens(12), max_tokens=1)
    engine.step(3)
    assert len(late.token_ids) == 1


def test_an_unread_scoring_call_holds_a_few_megabytes(wide_folder):
    async def check():
        engine = SteppedEngine(wide_folder)
        tracemalloc.start()
        reader = Reader(engine, ScoreRequest(token_ids=tuple(tokens(600)), k=65_536))
        steps = engine.finish()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert steps == engine.engine.counters.scored_positions <= 3
        assert peak < 10e6
        assert len((await reader.queue.receive()).to_piece().positions[0].top.token_ids) == 65_536

    asyncio.run(check())


def test_a_scoring_call_that_is_read_steadily_outlasts_an_update(wide_folder, monkeypatch):
    """Its reader takes a second of the engine's clock for each position."""
    now = [0.0]
    monkeypatch.setattr(changes.time, "monotonic", lambda: now[0])

    async def check():
        engine = SteppedEngine(wide_folder)
        reader = Reader(engine, ScoreRequest(token_ids=tuple(tokens(40)), k=16_384))
        engine.finish()
        commit, versions = engine.engine.commit(lambda: None, None, InFlight.KEEP), []
        while len(versions) < 39:
            output = await reader.queue.receive()
            versions += [output.version] * len(output.logprobs)
            now[0] += len(output.logprobs)
            engine.finish()
        assert (versions, commit.result(0)[0]) == ([0] * 39, 1)

    asyncio.run(check())


@both_runners
def test_no_token_is_computed_twice_for_a_slow_reader(folder, runner):
    async def check():
        engine, computed = SteppedEngine(folder, runner=runner), []
        params = SamplingParams(max_tokens=150, ignore_eos=True)
        request = GenerateRequest(
            prompt_token_ids=tuple(tokens(200)), n=8, sampling=params, top_logprobs=300, stream=True
        )
        reader, read, stalls = Reader(engine, request), 0, 0

        def count(module, inputs):
            if isinstance(module, torch.nn.Embedding):
                computed.append(inputs[0].numel())

        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            while read < 8 * 150:
                engine.finish()
                stalls += reader.queue.full_since is not None
                read += len((await reader.queue.receive()).token_ids)
        assert stalls > 2
        # On the flat runner, each sample computes the logits of the prompt's last token.
        assert sum(computed) == 200 + 8 * 149 + (7 if runner == "flat" else 0)

    asyncio.run(check())


def calls_in_a_step(engine):
    calls = []
    gc.collect()  # Or the step might run the finalizers of other tests' objects.
    sys.setprofile(lambda _, event, __: calls.append(event == "call"))
    engine.step()
    sys.setprofile(None)
    return sum(calls)


@pytest.mark.parametrize("waits_for", ["a version", "room", "a drain"])
def test_calls_that_wait_add_no_work_to_a_step(folder, new, waits_for):
    def work(waiting):
        engine = SteppedEngine(folder, max_sequences=4)
        engine.start([1, 2], n=4, max_tokens=100)
        engine.step()
        if waits_for == "a drain":
            engine.commit(new, InFlight.DRAIN)
        for _ in range(2):
            engine.start([3], n=waiting // 2, min_policy_version=int(waits_for == "a version"))
        engine.step(2)
        return calls_in_a_step(engine)

    assert work(8000) == work(2)


def test_a_longer_context_adds_no_work_to_a_step(long_folder):
    def work(context):
        engine = SteppedEngine(long_folder, kv_cache_tokens=16_384)
        engine.start(tokens(context), n=4, max_tokens=100)
        engine.step(10)
        return calls_in_a_step(engine)

    assert work(3000) == work(30)


@pytest.mark.parametrize("stop", [(), ("never",)])
def test_the_engine_detokenises_only_to_find_a_stop_string(engine, monkeypatch, stop):
    async def check():
        params = SamplingParams(stop=stop)
        request = GenerateRequest(prompt_token_ids=(1,), sampling=params, script=((70,) * 99,))
        reader, calls, settle = Reader(engine, request), [], Detokenizer._settle
        monkeypatch.setattr(Detokenizer, "_settle", lambda *a: calls.append(1) or settle(*a))
        engine.finish()
        assert len(calls) == (99 if stop else 0)
        assert (await reader.queue.receive()).to_piece().text == "g" * 99

    asyncio.run(check())


def test_without_memory_to_grow_only_what_does_not_fit_fails(folder, old, monkeypatch):
    engine, reserve = SteppedEngine(folder), KVCache.reserve

    def limited(cache, rows, positions):
        if positions > 64:
            raise torch.OutOfMemoryError("no room")
        reserve(cache, rows, positions)

    monkeypatch.setattr(KVCache, "reserve", limited)
    before = engine.start(tokens(20), max_tokens=8)
    too_long = engine.generate(tokens(100), max_tokens=8)
    after = engine.generate(tokens(50), max_tokens=8)
    assert [type(result) for result in too_long.results] == [ServerError]
    assert [(len(c.token_ids), is_right(c, old)) for c in (before, after)] == [(8, True)] * 2


def test_without_memory_for_its_cache_a_server_sleeps_on(engine, old, monkeypatch):
    engine.engine.sleep(SleepLevel.CACHE)
    call = engine.start(tokens(9), max_tokens=3)
    with monkeypatch.context() as patch:
        patch.setattr(engine.scheduler.cache, "capacity", 10**15)
        refused = engine.engine.wake()
        engine.finish()
    with pytest.raises(PreconditionError, match="no room for the cache"):
        refused.result(0)
    engine.engine.wake()
    engine.finish()
    assert (len(call.token_ids), is_right(call, old)) == (3, True)
