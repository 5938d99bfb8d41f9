"""The real weight path without an engine, in this process, where a test can see the model."""

import asyncio
import contextlib
import copy
import os
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import psutil
import pytest
import torch
import xxhash

from rollout_client import ConflictError, InvalidRequestError, RolloutClient
from rollout_grpc.core.weights import Batch, Chunk, TensorSpec
from rollout_grpc.engine.changes import WeightsState
from rollout_grpc.engine.policies import Policies
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc.server import GrpcServer
from rollout_grpc.updates.manager import WeightUpdates
from rollout_grpc.weights.store import WeightStore
from rollout_grpc.weights.tensors import bytes_of, wire_dtype
from tests.support.models import oracle_logprobs
from tests.support.servers import wait_until


class Commits:
    """Swaps at once or, while `hold` is set, when told to, as an engine that drains does."""

    def __init__(self):
        self.version = 0
        self.hold = False
        self.held = []
        self.modes = []
        self.policies = Policies()
        self.weights_state = WeightsState.SERVED

    @property
    def policy_version(self):
        return self.version

    def commit(self, swap, version, in_flight):
        future = Future()

        def run():
            if future.set_running_or_notify_cancel():
                swap()
                self.version = self.version + 1 if version is None else version
                future.set_result((self.version, 0.0))

        self.modes.append(in_flight)
        if self.hold:
            self.held.append(SimpleNamespace(run=run, future=future))
        else:
            run()
        return future

    def commit_adapter(self, name, lora, version, in_flight):
        future = Future()
        future.set_result((self.policies.advance(name, version, lora), 0.0))
        return future


@contextlib.contextmanager
def weights_server(model, root=None):
    """Yields the served `model`, its `commits`, the `address` and a `client`."""
    commits = Commits()
    weights = WeightUpdates(WeightStore(model), commits)
    started = Future()

    async def serve():
        server, stop = GrpcServer(), asyncio.Event()
        endpoint = await server.start(Endpoint("127.0.0.1", 0))
        await server.serve(SimpleNamespace(weights=weights), weights_root=root)
        started.set_result((str(endpoint), asyncio.get_running_loop(), stop))
        await stop.wait()
        await server.stop()
        await weights.close()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    address, loop, stop = started.result(20)
    try:
        with RolloutClient(address, timeout=30) as client:
            yield SimpleNamespace(model=model, commits=commits, address=address, client=client)
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


def saved_long_ago(model, folder, **options):
    """A server waits before it loads a folder that has only just been written."""
    model.save_pretrained(folder, **options)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    return folder


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def holds(model, tensors):
    """Whether the model's state is exactly `tensors`, cast to its dtypes."""
    state = model.state_dict()
    return state.keys() == tensors.keys() and all(
        torch.equal(state[name], tensors[name].to(state[name].dtype)) for name in state
    )


def lora_model(base, seed=0, name="default", **options):
    """A PEFT model over a copy of `base`, whose adapter changes the output."""
    import peft

    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(copy.deepcopy(base), config, adapter_name=name).eval()
    return train(model, seed)


def train(model, seed):
    """Stands for an optimizer's step."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
    return model


def assert_serves(client, model, **options):
    """Returns the version that scored."""
    prompt, completion = [1, 2, 3], [4, 5, 6, 7]
    scores = client.score_top_k(prompt + completion, start=len(prompt), **options)
    expected = oracle_logprobs(model, prompt, completion)
    assert [position.logprob for position in scores.positions] == pytest.approx(expected, abs=1e-3)
    return scores.policy_version


def batch_of(tensors, chunk_bytes=10_000):
    specs, chunks = [], []
    for index, (name, tensor) in enumerate(tensors.items()):
        specs.append(TensorSpec(name, wire_dtype(tensor.dtype), tuple(tensor.shape)))
        data = bytes_of(tensor.detach()).data
        for offset in range(0, len(data), chunk_bytes):
            piece = data[offset : offset + chunk_bytes]
            chunks.append(Chunk(index, offset, piece, xxhash.xxh3_64_intdigest(piece)))
    return Batch(tuple(specs), tuple(chunks))


def wait_for_turn(client):
    """Until any other update has ended, one way or the other."""

    def is_free():
        with pytest.raises((ConflictError, InvalidRequestError)) as refusal:
            client.push_weights({}, shared_memory=False)
        return refusal.type is InvalidRequestError

    wait_until(is_free)


def rings_of(process):
    """The shared memory that a process holds."""
    maps = psutil.Process(process.pid).memory_maps()
    return [m.path for m in maps if m.path.startswith("/dev/shm/rollout-grpc-") and m.rss]
