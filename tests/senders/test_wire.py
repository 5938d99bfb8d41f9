"""Several senders of one update, as clients made from the proto alone would call."""

import contextlib
import itertools
import queue
import random

import grpc
import pytest
import torch

from rollout_grpc.server.grpc import senders
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceStub
from tests.support.models import tiny_model
from tests.support.probes import open_channel
from tests.support.servers import wait_until
from tests.support.weights import holds, snapshot, wait_for_turn, weights_server

Request, Code = pb.StreamWeightsRequest, grpc.StatusCode
NAME, SHAPE = "model.embed_tokens.weight", (300, 48)
TOP, BOTTOM = ((0, 0), (150, 48)), ((150, 0), (150, 48))
IDS = map(str, itertools.count())


class Sender:
    def __init__(self, served, **manifest):
        self._queue, self._declared = queue.SimpleQueue(), 0
        self._queue.put(Request(manifest={"partial": True} | manifest))
        self.call = served.stub.StreamWeights.future(iter(self._queue.get, None), 30)
        self.call.add_done_callback(lambda _: self._queue.put(None))
        self.call.initial_metadata()

    def send(self, box, values=None, **changes):
        spec = {"name": NAME, "dtype": "D_TYPE_FLOAT32", "shape": SHAPE} | changes
        if box:
            spec["slice"] = {"offsets": box[0], "sizes": box[1]}
        data = (
            (torch.ones(box[1] if box else SHAPE) if values is None else values).numpy().tobytes()
        )
        chunk = {"tensor": self._declared, "size": len(data)}
        self._queue.put(Request(batch={"tensors": [spec], "chunks": [chunk], "data": data}))
        self._declared += 1

    def commit(self):
        self._queue.put(Request(commit={}))

    def assert_fails(self, code, reason):
        error = self.call.exception()
        assert (error.code(), reason in error.details()) == (code, True), error.details()


@pytest.fixture(scope="module")
def served():
    with weights_server(tiny_model()) as served, open_channel(served.address) as channel:
        served.stub = RolloutServiceStub(channel)
        yield served


def joined(served, count=2):
    update_id = next(IDS)
    return [Sender(served, update_id=update_id, senders=count, sender=n) for n in range(count)]


@contextlib.contextmanager
def changing_nothing(served):
    before, version = snapshot(served.model), served.commits.version
    yield
    wait_for_turn(served.client)
    assert holds(served.model, before)
    assert served.commits.version == version


def tiling(generator, offsets, sizes, depth):
    dim = generator.randrange(2)
    if not depth or sizes[dim] == 1:
        return [(offsets, sizes)]
    cut = generator.randrange(1, sizes[dim])
    first, second, later = list(sizes), list(sizes), list(offsets)
    first[dim], second[dim], later[dim] = cut, sizes[dim] - cut, offsets[dim] + cut
    return tiling(generator, offsets, first, depth - 1) + tiling(
        generator, later, second, depth - 1
    )


@pytest.mark.parametrize("seed", range(8))
def test_any_tiling_among_any_senders_gives_the_tensor(served, seed):
    generator, values = random.Random(seed), torch.randn(SHAPE)
    calls = joined(served, generator.randint(1, 5))
    boxes = tiling(generator, (0, 0), SHAPE, generator.randint(1, 4))
    for (row, column), (rows, columns) in generator.sample(boxes, len(boxes)):
        part = values[row : row + rows, column : column + columns]
        generator.choice(calls).send(((row, column), (rows, columns)), part)
    for call in generator.sample(calls, len(calls)):
        call.commit()
    replies = [sender.call.result() for sender in calls]
    assert replies == [replies[0]] * len(calls)
    assert replies[0].bytes_received == values.nbytes
    assert torch.equal(served.model.state_dict()[NAME], values)


@pytest.mark.parametrize(
    ("box", "changes", "code", "reason"),
    [
        (TOP, {}, Code.INVALID_ARGUMENT, "overlaps another"),
        (((149, 0), (150, 48)), {}, Code.INVALID_ARGUMENT, "overlaps another"),
        (((151, 0), (149, 48)), {}, Code.DATA_LOSS, "14,352 of its 14,400 values"),
        (((150, 0), (151, 48)), {}, Code.INVALID_ARGUMENT, "does not lie within"),
        (((2**64 - 1, 0), (2, 48)), {}, Code.INVALID_ARGUMENT, "does not lie within"),
        (((150,), (150,)), {}, Code.INVALID_ARGUMENT, "does not lie within"),
        (((150, 0), (0, 48)), {}, Code.INVALID_ARGUMENT, "is empty"),
        (None, {}, Code.INVALID_ARGUMENT, "declared twice"),
        (BOTTOM, {"shape": (301, 48)}, Code.INVALID_ARGUMENT, "301"),
        (BOTTOM, {"name": "lm_head.weight"}, Code.DATA_LOSS, "7,200 of its 14,400 values"),
        (BOTTOM, {"values": torch.ones(7199)}, Code.DATA_LOSS, "28,796 of the 28,800 bytes"),
        (BOTTOM, {"base_digest": "0" * 32}, Code.FAILED_PRECONDITION, "Send it whole"),
    ],
)
def test_every_value_must_come_exactly_once(served, box, changes, code, reason):
    with changing_nothing(served):
        first, second = joined(served)
        first.send(TOP)
        second.send(box, **changes)
        for sender in (first, second):
            sender.commit()
        for sender in (first, second):
            sender.assert_fails(code, reason)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_sender_that_leaves_without_its_commit_fails_the_other(served, lost):
    with changing_nothing(served):
        calls = joined(served)
        for sender, box in zip(calls, (TOP, BOTTOM), strict=True):
            sender.send(box)
        calls[1 - lost].commit()
        calls[lost].call.cancel()
        calls[1 - lost].assert_fails(Code.DATA_LOSS, f"Sender {lost} of 2")


def test_once_all_have_committed_only_the_first_sender_is_needed(served, monkeypatch):
    monkeypatch.setattr(served.commits, "hold", True)
    first, second = joined(served)
    for sender, box in ((first, TOP), (second, BOTTOM)):
        sender.send(box)
        sender.commit()
    wait_until(lambda: served.commits.held)
    second.call.cancel()
    served.commits.held.pop().run()
    assert first.call.result().policy_version == served.commits.version


def test_a_sender_that_never_joins_does_not_keep_the_turn(served, monkeypatch):
    monkeypatch.setattr(senders, "JOIN_SECONDS", 0.05)
    with changing_nothing(served):
        first = Sender(served, update_id=next(IDS), senders=3)
        first.commit()
        first.assert_fails(Code.ABORTED, "2 of the 3 senders did not join")


@pytest.mark.parametrize(
    ("manifest", "code", "reason"),
    [
        ({"senders": 2}, Code.INVALID_ARGUMENT, "needs an update_id"),
        ({"sender": 1}, Code.INVALID_ARGUMENT, "must be below senders, 1"),
        ({"senders": 4097, "update_id": "a"}, Code.INVALID_ARGUMENT, "may have 4,096"),
        ({"senders": 2, "sender": 1, "update_id": "a"}, Code.ABORTED, "No update 'a' is open"),
    ],
)
def test_a_manifest_that_fits_no_update_is_refused(served, manifest, code, reason):
    Sender(served, **manifest).assert_fails(code, reason)


def test_a_stranger_leaves_an_open_update_alone_and_a_double_fails_it(served):
    with changing_nothing(served):
        calls = [Sender(served, update_id="ours", senders=2, sender=n) for n in range(2)]
        Sender(served, update_id="theirs", senders=2, sender=1).assert_fails(Code.ABORTED, "No upd")
        calls.append(Sender(served, update_id="ours", senders=2, sender=1))
        for sender in calls:
            sender.assert_fails(Code.INVALID_ARGUMENT, "Two calls say that they are sender 1")
