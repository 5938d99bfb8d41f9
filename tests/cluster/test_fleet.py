"""Replicas that die at chosen moments. test_on_ray.py has real processes, at fewer moments."""

import asyncio
import copy
import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import replace

import pytest
from transformers.image_utils import make_flat_list_of_images

from rollout_client.calls import join_samples
from rollout_grpc.cluster.replicas import broadcast, buckets, link, messages
from rollout_grpc.core.errors import (
    InvalidRequestError,
    OverloadedError,
    PreconditionError,
    ServerError,
    UnavailableError,
)
from rollout_grpc.core.generation import GenerateRequest, SamplingParams
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.engine import output_queue
from tests.cluster.fleets import running_fleet
from tests.cluster.parts import (
    PROMPT,
    assert_all_serve,
    assert_right,
    assert_serves,
    nudged,
    wait_until_back,
    with_lora,
)
from tests.support import vision
from tests.support.faulty import lose_the_gpu
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model
from tests.support.servers import wait_until, wait_until_held_back

LONG = {"max_tokens": 400, "ignore_eos": True}


@pytest.fixture
def rig(folder):
    with running_fleet(folder) as rig:
        yield rig


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def busy_replica(client):
    (index,) = [
        r.index for r in client.info().replicas if r.running_sequences + r.waiting_sequences
    ]
    return index


@contextmanager
def paused_early(rig):
    """The engine pauses itself in what is begun inside. A pause from here could come too late."""
    steps, paused = itertools.count(1), Future()
    for engine in (actor.backend._engine for actor in rig.actors):

        def forward(*arguments, engine=engine, plain=engine._runner.forward):
            if next(steps) == 5:
                engine.pause(60).add_done_callback(paused.set_result)
            return plain(*arguments)

        engine._runner.forward = forward
    yield
    paused.result(30)
    rig.client.pause()


def kill_all(rig):
    for actor in rig.actors:
        actor.may_start = False
        actor.kill()
    wait_until(lambda: not any(replica.ready for replica in rig.client.info().replicas))


def let_all_start(rig):
    for actor in rig.actors:
        actor.may_start = True


@pytest.mark.parametrize("more", [{}, {"regex": "([a-z]{3}[0-9])+!{200}", "frequency_penalty": 1}])
def test_a_group_that_moves_is_the_group_that_would_have_been(rig, more):
    client, options = rig.client, {"n": 3, "seed": 1, "max_tokens": 150, "ignore_eos": True} | more
    expected = client.generate("Once", **options)
    counted = client.info().counters.generated_tokens

    with paused_early(rig):
        stream = client.stream("Once", **options)
        pieces = [next(stream)]
    # A token that died unsent would be sampled, and counted, again.
    made = client.info().counters.generated_tokens - counted
    while sum(len(piece.token_ids) for piece in pieces) < made:
        pieces.append(next(stream))
    rig.actors[busy_replica(client)].kill()
    wait_until_back(client, restarts=1)
    client.resume()

    for sample, right in zip(join_samples([*pieces, *stream]), expected, strict=True):
        assert (sample.token_ids, sample.text) == (right.token_ids, right.text)
        assert sample.logprobs == pytest.approx(right.logprobs, abs=1e-3)
    assert client.info().counters.generated_tokens == 2 * counted


def test_scoring_moves_but_never_mixes_weights(rig, models):
    tokens = [index % 250 for index in range(500)]
    request = ScoreRequest(token_ids=tuple(tokens), k=300)

    async def half_read():
        pieces = rig.backend.score(request)
        return pieces, await anext(pieces)

    async def rest(pieces):
        return [position.logprob async for piece in pieces for position in piece.positions]

    # The reader's window holds the later positions back, on a replica that then dies.
    (moving, first), (mixing, _) = rig.run(half_read()), rig.run(half_read())
    kill_all(rig)
    let_all_start(rig)
    logprobs = [position.logprob for position in first.positions] + rig.run(rest(moving))
    assert logprobs == pytest.approx(oracle_logprobs(models[0], tokens[:1], tokens[1:]), abs=1e-3)

    rig.client.push_weights(models[1], policy_version=0)
    with pytest.raises(UnavailableError, match="have been replaced"):
        rig.run(rest(mixing))


def test_a_replica_that_dies_in_any_phase_of_an_update_catches_up(rig, models):
    for version, phase in enumerate(["begin", "write", "prepare", "commit"], 1):
        rig.actors[version % 2].dies_at = phase
        model = models[version % 3 + 1]
        assert rig.client.push_weights(model).policy_version == version
        wait_until_back(rig.client, restarts=version)
        assert_all_serve(rig.client, model, version)
    assert rig.client.info().updates.count == 4


def test_a_replica_sends_the_weights_to_be_saved(rig, models, tmp_path):
    rig.client.push_weights(models[1])
    assert rig.client.save_weights(tmp_path) == rig.client.verify_weights(tmp_path) == 1


def test_nothing_is_committed_until_all_have_staged(rig, models, pool):
    slow, quick = rig.actors
    slow.held_at = "prepare"
    push = pool.submit(rig.client.push_weights, models[1])
    wait_until(lambda: "prepare" in slow.heard and "prepare" in quick.heard)
    assert [replica.policy_version for replica in rig.client.info().replicas] == [0, 0]
    assert "commit" not in quick.heard
    slow.held_at = None
    assert push.result().policy_version == 1


def test_a_replica_that_refuses_the_commit_serves_nothing_until_it_has_caught_up(rig, models):
    def refuse(*_):
        raise PreconditionError("Not now.")

    rig.actors[0].backend._engine.commit = refuse
    rig.actors[0].may_start = False
    rig.client.push_weights(models[1])
    assert [replica.ready for replica in rig.client.info().replicas] == [False, True]
    assert_serves(rig.client, models[1], 1)
    let_all_start(rig)
    wait_until_back(rig.client, restarts=1)
    assert_all_serve(rig.client, models[1], 1)


def test_bad_repeated_and_delta_updates_act_alike_on_a_deep_tree(folder, models):
    with running_fleet(folder, count=5) as rig:
        client, broken = rig.client, copy.deepcopy(models[1])
        broken.model.norm.weight.data[3] = float("nan")
        with pytest.raises(InvalidRequestError, match=r"model\.norm\.weight"):
            client.push_weights(broken)
        assert_all_serve(client, models[0], 0)

        whole = client.push_weights(models[1], delta=True, update_id="once")
        rig.actors[0].kill()
        wait_until_back(client, restarts=1)
        assert client.push_weights(models[1], delta=True, update_id="once").policy_version == 1
        delta = client.push_weights(stepped := nudged(models[1]), delta=True)
        assert delta.bytes_received < whole.bytes_received / 5
        assert_all_serve(client, stepped, 2)
        assert client.verify_weights(stepped) == 2


def test_an_update_of_many_buckets_arrives_and_is_passed_on_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    monkeypatch.setattr(broadcast, "_BUCKETS_UNDER_WAY", 2)
    old, new = (tiny_model(seed=seed, vocab_size=110_000) for seed in range(2))
    with running_fleet(save_checkpoint(old, tmp_path), count=3) as rig:
        rig.client.push_weights(new)
        assert rig.actors[2].heard.count("write") > 4
        rig.actors[2].kill()
        wait_until_back(rig.client, restarts=1)
        assert_all_serve(rig.client, new, 1)


def test_a_new_replica_gets_the_adapters_the_pause_and_the_sleep(rig, models, pool):
    client, adapted = rig.client, with_lora(models[1])
    client.push_weights(models[1])
    for name in ("kept", "kept", "dropped"):
        client.push_weights(adapted, adapter=name)
    client.unload_adapter("dropped")
    client.pause()
    client.sleep()
    rig.actors[0].kill()
    wait_until_back(client, restarts=1)

    info = rig.run(rig.actors[0].backend.info())
    assert (info.paused, info.sleep_level, info.policy_version) == (True, 1, 1)
    assert [(adapter.name, adapter.policy_version) for adapter in info.adapters] == [("kept", 2)]
    client.wake()
    assert_all_serve(client, adapted, 2, adapter="kept")


def test_a_replica_that_starts_during_the_deeper_sleep_waits_for_weights(rig, models):
    client = rig.client
    client.push_weights(models[1])
    client.sleep(2)
    rig.actors[1].kill()
    wait_until_back(client, restarts=1)
    assert rig.run(rig.actors[1].backend.info()).needs_weights
    with pytest.raises(PreconditionError, match="whole update"):
        client.wake()
    assert client.push_weights(models[2]).policy_version == 2
    assert_all_serve(client, models[2], 2)


def test_the_checkpoint_is_never_served_in_place_of_lost_weights(rig, models):
    client, adapted = rig.client, with_lora(models[2])
    client.push_weights(models[1], update_id="first")
    client.push_weights(adapted, adapter="kept")
    instance = client.info().instance_id
    kill_all(rig)
    let_all_start(rig)
    wait_until(lambda: all(replica.process_id for replica in client.info().replicas))

    info = client.info()
    assert (info.needs_weights, info.instance_id != instance) == (True, True)
    with pytest.raises(UnavailableError, match="whole update"):
        client.generate(PROMPT)
    with pytest.raises(PreconditionError):
        client.push_weights({"model.norm.weight": models[2].model.norm.weight}, partial=True)
    assert client.push_weights(models[2], update_id="first").policy_version == 2
    assert_all_serve(client, models[2], 2)
    assert_serves(client, adapted, 1, adapter="kept")


def test_a_source_that_dies_leaves_no_half_copied_weights(rig, models):
    rig.client.push_weights(models[1])
    rig.actors[1].dies_at = "export"
    rig.actors[0].kill()
    wait_until(lambda: rig.client.info().needs_weights)
    rig.client.push_weights(models[2])
    wait_until_back(rig.client, restarts=2)
    assert_all_serve(rig.client, models[2], 2)


def test_requests_that_wait_for_a_replica_can_be_aborted_or_go_on(rig, models, pool):
    client = rig.client
    kill_all(rig)
    aborted = pool.submit(client.generate, PROMPT, n=2, request_id="unwanted")
    served = pool.submit(assert_serves, client, models[0], 0)
    wait_until(lambda: client.info().waiting_sequences == 3)
    assert client.abort("unwanted") == 2
    assert [(s.finish_reason, s.token_ids) for s in aborted.result()] == [("abort", ())] * 2
    let_all_start(rig)
    served.result()


def test_a_drain_during_sleep_is_refused_by_all(rig, models):
    client = rig.client
    with paused_early(rig):
        stream = client.stream(PROMPT, **LONG)
        pieces = [next(stream)]
    client.sleep()
    client.resume()
    with pytest.raises(PreconditionError, match="drained"):
        client.push_weights(models[1], in_flight="drain")
    client.push_weights(models[1])
    client.wake()
    (sample,) = join_samples([*pieces, *stream])
    assert set(sample.policy_versions) == {0, 1}
    assert_right(models, PROMPT, sample.token_ids, sample.logprobs, sample.policy_versions)
    assert sum(replica.restarts for replica in client.info().replicas) == 0


def test_a_caller_that_stops_reading_holds_its_samples_back(rig):
    request = GenerateRequest(
        prompt_token_ids=tuple(PROMPT),
        n=8,
        top_logprobs=300,
        stream=True,
        sampling=SamplingParams(**LONG),
    )
    pieces = rig.backend.generate(request)

    async def read(tokens):
        while tokens > 0:
            tokens -= len((await anext(pieces)).token_ids)

    rig.run(read(1))
    made = wait_until_held_back(rig.client)
    # Each of the samples may have gathered a piece, and two more are on their way.
    room = messages.WINDOW + output_queue.CAPACITY + (request.n + 2) * output_queue.PIECE_NUMBERS
    assert made * 600 < room < request.n * LONG["max_tokens"] * 600 / 2
    rig.run(read(made + 50))
    rig.run(pieces.aclose())
    wait_until(lambda: (i := rig.client.info()).running_sequences + i.waiting_sequences == 0)


def test_requests_leave_a_silent_replica_and_a_failed_engine(rig, models, monkeypatch):
    monkeypatch.setattr(link, "SILENT_SECONDS", 1)
    rig.actors[0].held_at = "generate"
    assert_serves(rig.client, models[0], 0)
    monkeypatch.undo()
    rig.actors[0].held_at = None
    wait_until(lambda: all(replica.ready for replica in rig.client.info().replicas))

    restarts = rig.client.info().replicas[0].restarts
    rig.actors[0].backend._engine._runner.forward = lambda *_: lose_the_gpu(monkeypatch.setattr)
    assert_serves(rig.client, models[0], 0, [7, 8, 9])
    assert rig.client.info().replicas[0].restarts == restarts + 1


def test_a_request_that_kills_every_replica_is_given_up(rig):
    for actor in rig.actors:
        send = actor.send

        async def deadly(commands, actor=actor, send=send):
            actor.dies_at = "generate"
            await send(commands)

        actor.send = deadly
    with pytest.raises(ServerError, match="4 replicas died"):
        rig.client.generate(PROMPT)


def test_the_server_fails_when_no_replica_can_start(rig):
    for actor in rig.actors:
        actor.can_load = False
        actor.kill()
    failure = rig.run(asyncio.wait_for(rig.backend.failure(), 30))
    assert "No replica can be started again" in str(failure)


@pytest.mark.parametrize("mode", ["drain", "abort"])
@pytest.mark.parametrize("has_moved", [True, False], ids=["moved", "not yet moved"])
def test_a_sample_whose_replica_died_spans_no_drain_or_abort(rig, models, mode, has_moved):
    client = rig.client
    request = GenerateRequest(
        prompt_token_ids=tuple(PROMPT),
        stream=True,
        top_logprobs=300,
        sampling=SamplingParams(**LONG),
    )
    pieces = rig.backend.generate(request)

    async def first():
        return await anext(pieces)

    async def rest():
        return [piece async for piece in pieces]

    with paused_early(rig):
        begun = rig.run(first())
    rig.actors[busy_replica(client)].kill()
    wait_until_back(client, restarts=1)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(rig.run, rest()) if has_moved else None
        wait_until(
            lambda: not has_moved or any(r.waiting_sequences for r in client.info().replicas)
        )
        client.push_weights(models[1], in_flight=mode)
        client.resume()
        (sample,) = join_samples([begun, *(reading.result() if reading else rig.run(rest()))])
    assert set(sample.policy_versions) == {0}
    assert sample.finish_reason == ("length" if has_moved and mode == "drain" else "abort")


def test_scoring_with_images_that_moves_does_everything_once(tmp_path, monkeypatch):
    model, processor = vision.tiny_vlm("llava")
    (image,) = processor.tokenizer.encode(processor.image_token, add_special_tokens=False)
    colours = ("red", "green", "blue", "white", "black")
    images = tuple(vision.file_of(vision.square(colour)) for colour in colours)
    # The last image token was sampled. The call moves past it, and it must not become an image.
    tokens = (*[image] * 5, 5, 6, image, *(7 + index % 200 for index in range(400)))
    request = ScoreRequest(token_ids=tokens, start=6, k=250, images=images)
    processed, kind = [], type(processor.image_processor)

    def counting(self, images, *args, preprocess=kind.preprocess, **options):
        processed.extend(make_flat_list_of_images(images))
        return preprocess(self, images, *args, **options)

    async def read(pieces, count=1000):
        logprobs = []
        while len(logprobs) < count and (piece := await anext(pieces, None)):
            logprobs += [position.logprob for position in piece.positions]
        return logprobs

    with running_fleet(str(vision.save_vlm(model, processor, tmp_path)), count=1) as rig:
        monkeypatch.setattr(kind, "preprocess", counting)
        right = rig.run(read(rig.backend.score(request)))
        times_processed = len(processed) / len(images)
        moving = rig.backend.score(request)
        first = rig.run(read(moving, 1))
        kill_all(rig)
        let_all_start(rig)
        rest = rig.run(read(moving))
        assert first + rest == pytest.approx(right, abs=1e-3)
        scored_after_move = rig.run(rig.actors[0].backend.info()).counters.scored_positions
        assert (0 < scored_after_move <= len(rest), times_processed) == (True, 1)


@pytest.mark.parametrize(
    "stops",
    [
        {"stop_token_ids": tuple(range(200))},
        {"stop": tuple(f"{index:100}" for index in range(60))},
    ],
    ids=["ids", "strings"],
)
def test_stops_fill_the_queue_behind_replicas_as_they_do_for_one_engine(rig, stops):
    plain = GenerateRequest(prompt_token_ids=(1, 2), sampling=SamplingParams(**LONG), stream=True)
    heavy = replace(plain, sampling=SamplingParams(**LONG, **stops))

    async def ask_behind(first, backend):
        backend._queue._max_bytes = 5000
        async with aclosing(backend.generate(first)) as held:
            await anext(held)
            async with aclosing(backend.generate(plain)) as pieces:
                return await anext(pieces)

    for backend in (rig.backend, rig.actors[0].backend):
        with pytest.raises(OverloadedError):
            rig.run(ask_behind(heavy, backend))
        assert rig.run(ask_behind(plain, backend)).token_ids
        if backend is rig.backend:  # It was the router's queue that refused.
            assert sum(actor.heard.count("generate") for actor in rig.actors) == 3
