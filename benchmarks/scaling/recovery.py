"""How long a killed replica takes to serve again, with weights from another node."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from benchmarks.scaling.rig import Server, Table
from rollout_client import RolloutClient
from rollout_grpc.cluster.replicas.node import LocalNode, new_credentials
from tests.support.servers import wait_until


def measure(model: str, rounds: int) -> str:
    table = Table()
    with (
        _two_nodes() as address,
        Server(model, "--replicas=2", f"--ray-address={address}") as server,
        RolloutClient(server.address) as client,
    ):
        for _ in range(rounds):
            table.add("From a kill until it serves", {"Seconds": _recover(client)})
    return str(table)


def _recover(client: RolloutClient) -> float:
    victim, began = client.info().replicas[0], time.perf_counter()
    os.kill(victim.process_id, signal.SIGKILL)
    wait_until(lambda: (r := client.info().replicas[0]).ready and r.restarts > victim.restarts, 300)
    return time.perf_counter() - began


@contextlib.contextmanager
def _two_nodes() -> Iterator[str]:
    """Each has room for one replica, and an object store of its own."""
    credentials = new_credentials()
    os.environ.update(credentials)
    with contextlib.ExitStack() as nodes:
        nodes.callback((head := LocalNode(1, credentials)).stop)
        address = head.wait_for_address()
        nodes.callback((second := LocalNode(1, credentials, join=address)).stop)
        second.wait_for_address()
        yield address
