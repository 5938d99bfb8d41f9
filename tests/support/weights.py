"""The real weight path without an engine, in this process, where a test can see the model."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import torch

from rollout_client import RolloutClient
from rollout_grpc.engine.updates import WeightUpdates
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc_server import GrpcServer
from rollout_grpc.weights.store import WeightStore


class Commits:
    """Swaps at once or, while `hold` is set, when told to, as an engine that drains does."""

    def __init__(self):
        self.version = 0
        self.hold = False
        self.held = []
        self.modes = []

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


@contextlib.contextmanager
def weights_server(model):
    """Yields the served `model`, its `commits`, the `address` and a `client`."""
    commits = Commits()
    weights = WeightUpdates(WeightStore(model), commits)
    started = Future()

    async def serve():
        server, stop = GrpcServer(), asyncio.Event()
        endpoint = await server.start(Endpoint("127.0.0.1", 0))
        await server.serve(SimpleNamespace(weights=weights))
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


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def holds(model, tensors):
    """Whether the model's state is exactly `tensors`, cast to its dtypes."""
    state = model.state_dict()
    return state.keys() == tensors.keys() and all(
        torch.equal(state[name], tensors[name].to(state[name].dtype)) for name in state
    )
