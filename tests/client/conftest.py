import asyncio
import inspect

import pytest

from rollout_client import AsyncRolloutClient, RolloutClient


class Blocking:
    """Drives the async client from plain code, so that one test pins both clients."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        def call(*arguments, **options):
            async def start():
                result = getattr(self._client, name)(*arguments, **options)
                return await result if inspect.isawaitable(result) else result

            result = self._runner.run(start())
            return self._iterate(result) if inspect.isasyncgen(result) else result

        return call

    def _iterate(self, pieces):
        async def step(awaitable):
            return await awaitable

        try:
            while piece := self._runner.run(step(anext(pieces, None))):
                yield piece
        finally:
            self._runner.run(step(pieces.aclose()))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes clients of either kind, and closes them afterwards."""
    clients = []
    with asyncio.Runner() as runner:

        def connect(address, timeout=20, **options):
            if request.param == "sync":
                clients.append(RolloutClient(address, timeout=timeout, **options))
            else:
                client = AsyncRolloutClient(address, timeout=timeout, **options)
                clients.append(Blocking(client, runner))
            return clients[-1]

        yield connect
        for client in clients:
            client.close()
