"""What a whole update costs the sender, the router, Ray and each replica."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

import psutil
import torch
import transformers

from benchmarks.scaling.rig import Server, Table, cpu_seconds, in_turns, suspended
from rollout_client import RolloutClient
from rollout_grpc.cluster.replicas.node import LocalNode, new_credentials
from tests.support.servers import wait_until

_NODES = "2 replicas on 2 nodes"


def measure(model: str, rounds: int) -> str:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tensors = {name: tensor.detach().clone() for name, tensor in loaded.named_parameters()}
    table = Table(f"{sum(tensor.nbytes for tensor in tensors.values()) / 1e6:.0f} MB to")
    with contextlib.ExitStack() as stack:
        flags = {
            "A plain server": (),
            "1 replica": ("--replicas=1",),
            "2 replicas": ("--replicas=2",),
            _NODES: ("--replicas=2", f"--ray-address={stack.enter_context(_two_nodes())}"),
        }
        nodes = psutil.Process().children()
        servers = {name: stack.enter_context(Server(model, *flags[name])) for name in flags}
        clients = {n: stack.enter_context(RolloutClient(s.address)) for n, s in servers.items()}

        def push(name: str) -> dict[str, float]:
            replicas = [psutil.Process(r.process_id) for r in clients[name].info().replicas]
            raylets = {psutil.Process(replica.ppid()) for replica in replicas}
            groups = {"Sender": [psutil.Process()], "Router": [servers[name].process]}
            groups |= {"Ray's nodes": list(raylets), "Replicas": replicas} if replicas else {}
            others = [server.process for other, server in servers.items() if other != name]
            with suspended(others + ([] if name == _NODES else nodes)), cpu_seconds(groups) as used:
                began = time.perf_counter()
                update = clients[name].push_weights(tensors, shared_memory=False, delta=False)
                seconds = time.perf_counter() - began
            return {
                "Seconds": seconds,
                "Stall in ms": 1000 * update.stall_seconds,
                **{f"{group}, CPU s": value for group, value in used.items()},
            }

        for name in servers:
            push(name)  # Each receiver touches its memory for the first time.
        for number in range(rounds):
            for name in in_turns(servers, number):
                table.add(name, push(name))
        recovery = Table()
        for _ in range(rounds):
            recovery.add("From a kill until it serves", {"Seconds": _recover(clients[_NODES])})
        for client in clients.values():
            client.verify_weights(tensors)
    return f"{table}\n\n{recovery}"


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
