"""The fixture, and the hook that fails a test whose script ran out."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from rollout_client.testing.server import MakeRolloutServer, RolloutServer

_SERVERS = pytest.StashKey[list[RolloutServer]]()


@pytest.fixture
def make_rollout_server(request: pytest.FixtureRequest) -> Iterator[MakeRolloutServer]:
    """Starts a real rollout server per call. All of them stop when the test ends."""
    servers: list[RolloutServer] = request.node.stash.setdefault(_SERVERS, [])
    with contextlib.ExitStack() as stack:

        def make(*arguments: Any, **options: Any) -> RolloutServer:
            servers.append(stack.enter_context(RolloutServer(*arguments, **options)))
            return servers[-1]

        yield make
    del request.node.stash[_SERVERS]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A trainer may swallow the failed call, or turn it into a timeout that hides the cause."""
    try:
        yield
    except BaseException as error:
        for overrun in _overruns(item):
            error.add_note(overrun)
        raise
    if overruns := _overruns(item):
        pytest.fail("\n".join(overruns), pytrace=False)


def _overruns(item: pytest.Item) -> list[str]:
    found = (server.take_overrun() for server in item.stash.get(_SERVERS, []))
    return [overrun for overrun in found if overrun]
