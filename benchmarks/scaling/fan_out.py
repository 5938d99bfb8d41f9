"""What a whole update over TCP costs the sender, the router, Ray and the replicas."""

import time

import psutil
import torch
import transformers

from benchmarks.released import released_tree
from benchmarks.scaling.rig import Server, Table, cpu_seconds, in_turns
from rollout_client import RolloutClient

_REPLICAS = 1, 2, 4


def measure(model: str, rounds: int) -> str:
    """One server runs at a time, since four replicas take 7 GB."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tensors = {name: tensor.detach().clone() for name, tensor in loaded.named_parameters()}
    table = Table(f"{sum(tensor.nbytes for tensor in tensors.values()) / 1e6:.0f} MB to")
    trees = {"first release": released_tree(), "now": None}
    for number, count in enumerate(_REPLICAS):
        for name, tree in in_turns(trees.items(), number):
            # No token is sampled, so the replicas need not choose kernels.
            with (
                Server(model, f"--replicas={count}", "--portable", tree=tree) as server,
                RolloutClient(server.address) as client,
            ):
                _push(client, server, tensors)  # The replicas touch their memory.
                for _ in range(rounds):
                    table.add(f"{count}, {name}", _push(client, server, tensors))
                client.verify_weights(tensors)
    return str(table)


def _push(
    client: RolloutClient, server: Server, tensors: dict[str, torch.Tensor]
) -> dict[str, float]:
    replicas = [psutil.Process(replica.process_id) for replica in client.info().replicas]
    groups = {
        "Router": [server.process],
        "Sender": [psutil.Process()],
        "Ray's node": [psutil.Process(replicas[0].ppid())],
        "All replicas": replicas,
    }
    with cpu_seconds(groups) as used:
        began = time.perf_counter()
        update = client.push_weights(tensors, shared_memory=False, delta=False)
        seconds = time.perf_counter() - began
    costs = {f"{name}, CPU s/GB": cpu * 1e9 / update.bytes_received for name, cpu in used.items()}
    return costs | {"Seconds": seconds, "Stall in ms": 1000 * update.stall_seconds}
