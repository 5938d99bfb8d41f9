"""Processes that form a gloo group, and run the functions that they are sent."""

import contextlib
import os
import pickle
import sys
import tempfile
from datetime import timedelta
from multiprocessing.connection import Client, Listener
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from rollout_client import RolloutClient
from tests.support import forking

_CLIENTS = {}


class Ranks:
    def __init__(self, processes, connections):
        self.processes, self._connections = processes, connections

    def outcomes(self, function, *arguments, then_exit=False, **options):
        """What each rank returns or raises, or EOFError if it dies."""
        for connection in self._connections:
            # Left to multiprocessing, torch would pass tensors through shared memory.
            connection.send_bytes(pickle.dumps((function, arguments, options, then_exit)))
        outcomes = []
        for connection in self._connections:
            try:
                outcomes.append(connection.recv())
            except EOFError as error:
                outcomes.append(error)
        return outcomes

    def run(self, function, *arguments, **options):
        outcomes = self.outcomes(function, *arguments, **options)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


@contextlib.contextmanager
def running_ranks(count=2):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(Listener(f"{folder}/{rank}")) for rank in range(count)]
        processes = [
            stack.enter_context(forking.running_module(__name__, folder, rank, count))
            for rank in range(count)
        ]
        yield Ranks(processes, [stack.enter_context(each.accept()) for each in listeners])


def join_group(folder, rank, count):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    meeting = Path(folder, "store").as_uri()
    dist.init_process_group("gloo", meeting, timedelta(minutes=2), world_size=count, rank=rank)


def client_of(address):
    """It lasts, and so do the copies that its deltas go by."""
    if address not in _CLIENTS:
        _CLIENTS[address] = RolloutClient(address, timeout=60)
    return _CLIENTS[address]


def in_shards(tensors, dim=0):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: distribute_tensor(t.detach(), mesh, [Shard(dim % t.ndim)], src_data_rank=None)
        for name, t in tensors.items()
    }


def push_shards(address, tensors, dim=0, **options):
    shards = in_shards(tensors, dim)
    return client_of(address).push_weights(shards, group=dist.group.WORLD, **options)


def _serve(folder, rank, count):
    with Client(f"{folder}/{rank}") as connection, contextlib.suppress(EOFError):
        join_group(folder, int(rank), int(count))
        then_exit = False
        while not then_exit:
            function, arguments, options, then_exit = connection.recv()
            try:
                outcome = function(*arguments, **options)
            except Exception as error:
                outcome = error
            connection.send(outcome)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
