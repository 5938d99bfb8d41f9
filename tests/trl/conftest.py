import pytest

from rollout_client import RolloutClient


@pytest.fixture(scope="module")
def address(server, model):
    """The shared server, which gets its own weights back after the trainers have used it."""
    with RolloutClient(server.address) as client:
        version = client.info().policy_version
        yield server.address
        client.push_weights(model, policy_version=version)
