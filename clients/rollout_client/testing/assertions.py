"""Checks on what a server serves."""

from contextlib import nullcontext

from rollout_client.client import RolloutClient
from rollout_client.testing.server import RolloutServer
from rollout_client.weights.options import WeightSource
from rollout_grpc.core.errors import WeightMismatchError


def assert_serves(
    server: RolloutServer | str, model: WeightSource, *, policy_version: int | None = None
) -> None:
    """Fails, naming the tensors that differ, unless the served weights are bit for bit `model`'s.

    `server` may be an address. `model` is anything that `push_weights` takes.
    """
    __tracebackhide__ = True
    with RolloutClient(server) if isinstance(server, str) else nullcontext(server.client) as client:
        try:
            served = client.verify_weights(model)
        except WeightMismatchError as error:
            raise AssertionError(str(error)) from None
    if policy_version not in (None, served):
        raise AssertionError(
            f"The weights are right, but their version is {served}, not {policy_version}."
        )
