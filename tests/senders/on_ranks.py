"""What each of a trainer's ranks does in test_ranks.py."""

import asyncio
import contextlib
import os
import signal
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from rollout_client import AsyncRolloutClient, LoraWeights
from rollout_client.weights.batches import BatchWriter
from tests.soak import plan
from tests.soak.sender import send_small_batches
from tests.support.pages import function_on
from tests.support.ranks import client_of, in_shards


def under_fsdp2(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def counted_push(address, source, *, may_gather=False, **options):
    """The update, and the bytes that this rank sent."""
    with contextlib.ExitStack() as stack:
        if not may_gather:
            stack.enter_context(patch.object(DTensor, "redistribute", side_effect=AssertionError))
        write = stack.enter_context(
            patch.object(BatchWriter, "write", autospec=True, side_effect=BatchWriter.write)
        )
        update = client_of(address).push_weights(source, **{"group": dist.group.WORLD} | options)
    return update, sum(len(call.args[1]) for call in write.call_args_list)


def push_model(address, model, form, **options):
    if form != "replicated":
        model = under_fsdp2(model)
    source = model.state_dict() if form == "state dict" else model
    return counted_push(address, source, **options)


def push_as_the_manual_does(address, model):
    return function_on("docs/weights.md", "sync")(client_of(address), under_fsdp2(model), 5)


def push_adapter(address, version):
    lora = plan.adapter_of(version)
    shards = LoraWeights(in_shards(dict(lora.tensors)).items(), lora.scales)
    return counted_push(address, shards, adapter=plan.ADAPTER, policy_version=version)


def push_on_a_grid(address, model, kind):
    """On four ranks: FSDP2 over tensor parallelism, or two copies of two shards."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if kind == "tensor parallel":
        styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
        for layer in model.model.layers:
            parallelize_module(layer.mlp, mesh["inner"], styles | {"down_proj": RowwiseParallel()})
        mesh = mesh["outer"]
    sharded = under_fsdp2(model, mesh)
    if kind != "one of the copies":
        return counted_push(address, sharded)
    if mesh["outer"].get_local_rank() == 0:
        return None, 0
    return counted_push(address, sharded, group=mesh["inner"].get_group())


def push_partial_sums(address, tensors):
    mesh = init_device_mesh("cpu", (2,))
    halves = {name: DTensor.from_local(t / 2, mesh, [Partial()]) for name, t in tensors.items()}
    return counted_push(address, halves, may_gather=True)


def push_async(address, tensors):
    async def push():
        async with AsyncRolloutClient(address) as client:
            return await client.push_weights(in_shards(tensors), group=dist.group.WORLD)

    return asyncio.run(push())


def push_with_fault(address, tensors, rank, fault):
    shards, options, faulty = in_shards(tensors), {}, dist.get_rank() == rank

    def pairs():
        for index, (name, shard) in enumerate(shards.items()):
            if faulty and index == len(shards) - 2:
                match fault:
                    case "dies":
                        os.kill(os.getpid(), signal.SIGKILL)
                    case "raises":
                        raise KeyError("the trainer's own")
                    case "diverges":
                        shard.to_local().fill_(torch.nan)
                    case "skips":
                        continue
            yield name, shard

    if faulty:
        options = {"typo": {"in_flight": "kep"}, "differs": {"policy_version": 99}}.get(fault, {})
    if fault == "dies":
        send_small_batches()
    return client_of(address).push_weights(pairs(), group=dist.group.WORLD, **options)
