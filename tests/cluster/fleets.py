"""Real replicas behind the real router, but on threads, where a restart costs no imports."""

import asyncio
import contextlib
import pickle
import threading
from types import SimpleNamespace

from rollout_client import RolloutClient
from rollout_grpc.cluster.replicas.backend import ReplicatedBackend
from rollout_grpc.cluster.replicas.fleet import Fleet
from rollout_grpc.cluster.replicas.messages import Call
from rollout_grpc.cluster.replicas.replica import Replica
from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.weights import DType
from rollout_grpc.engine.build import load_codec
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.local_backend import LocalBackend
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc.server import GrpcServer

# transformers patches its own classes while it loads a model.
_LOADING = threading.Lock()


class BucketRef:
    def __init__(self, bucket):
        self._bytes = pickle.dumps(bucket)

    def __await__(self):
        return asyncio.sleep(0, pickle.loads(self._bytes)).__await__()


class ThreadActor:
    """Implements `Actor`, and fails on cue."""

    def __init__(self):
        self.dies_at = None
        """The method at whose call it dies."""
        self.held_at = None
        """The method whose call, and all after it, it does not hear until this is cleared."""
        self.may_start = self.can_load = True
        self.heard, self.backend = [], None
        self._loop = asyncio.get_running_loop()

    @property
    def port(self):
        return self._replica.port

    def kill(self):
        self._loop.call_soon_threadsafe(self._death.set)

    async def reach(self):
        await self.close()
        while not self.may_start:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._replica, self._death = (
            Replica(self._load, BucketRef, lambda: "127.0.0.1"),
            asyncio.Event(),
        )

    async def start(self, options):
        return await self._replica.start(options)

    async def send(self, commands):
        for command in pickle.loads(pickle.dumps(commands)):
            if isinstance(command, Call):
                self.heard.append(command.method.__name__)
                while command.method.__name__ == self.held_at:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                if command.method.__name__ == self.dies_at:
                    self.dies_at = None
                    self._death.set()
            if self._death.is_set():
                raise ConnectionError("It was killed.")
            await self._replica.send([command])

    async def receive(self):
        replies, death = map(asyncio.create_task, (self._replica.receive(), self._death.wait()))
        try:
            await asyncio.wait([replies, death], return_when=asyncio.FIRST_COMPLETED)
            if death.done():
                raise ConnectionError("It was killed.")
            return pickle.loads(pickle.dumps(replies.result()))
        finally:
            replies.cancel()
            death.cancel()

    async def close(self):
        if backend := self.backend:
            self.backend = None
            await self.port.close()
            await backend.close()

    def _load(self, options):
        if not self.can_load:
            raise StartupError("There is no room for the model.")
        with _LOADING:
            self.backend = LocalBackend.start(options, lambda _: None)
        return self.backend


@contextlib.contextmanager
def running_fleet(folder, count=2, weights_root=None, guards=(), **client_options):
    """Yields the `actors`, the `backend`, a `client`, and `run` for a coroutine."""
    options = EngineOptions(
        model=folder, dtype=DType.FLOAT32, threads=1, kv_cache_tokens=8192, portable=True
    )
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    rig = SimpleNamespace(run=lambda work: asyncio.run_coroutine_threadsafe(work, loop).result(60))

    async def start():
        rig.actors = [ThreadActor() for _ in range(count)]
        fleet = Fleet(rig.actors, options)
        await fleet.open()
        rig.backend = ReplicatedBackend(
            fleet, options, load_codec(options), BucketRef, lambda: None
        )
        rig.server = GrpcServer(*guards)
        endpoint = await rig.server.start(Endpoint("127.0.0.1", 0))
        await rig.server.serve(rig.backend, weights_root=weights_root)
        return str(endpoint)

    async def stop():
        await rig.server.stop(0)
        await rig.backend.close()
        for actor in rig.actors:
            await actor.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    try:
        rig.address = rig.run(start())
        with RolloutClient(rig.address, timeout=30, retries=0, **client_options) as rig.client:
            yield rig
    finally:
        rig.run(stop())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
