"""Fixtures for whatever starts servers, or sends its weights to the shared one."""

import sys

import pytest

from rollout_client import RolloutClient
from rollout_client.training import local_server
from tests.support import forking


@pytest.fixture(scope="module", autouse=True)
def own_servers():
    """The process of each server that a trainer has started, and its environment."""
    started, spawn = [], local_server._spawn

    def fork(python, arguments, output, env):
        if forking.available() and python == sys.executable:
            process = forking.ForkedProcess("rollout_grpc.serve", arguments, output, env, None)
        else:
            process = spawn(python, arguments, output, env)
        process.env = env
        started.append(process)
        return process

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local_server, "_spawn", fork)
        yield started


@pytest.fixture(scope="module")
def address(server, model):
    """The shared server, which gets its own weights back after the trainers have used it."""
    with RolloutClient(server.address) as client:
        version = client.info().policy_version
        yield server.address
        for adapter in client.info().adapters:
            client.unload_adapter(adapter.name)
        client.push_weights(model, policy_version=version)
