"""verl's config, and stand-ins for those of its parts that need an accelerator."""

import asyncio
import os
import re
import shlex
from pathlib import Path

import hydra
import ray
import torch
import verl
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout import get_rollout_class

PYTHON = os.environ["ROLLOUT_SERVER_PYTHON"]
PROMPT = [5, 6, 7]
OURS = "+actor_rollout_ref.rollout.engine_kwargs.rollout_grpc"


def make_overrides(folder, *overrides, ours=None, **rollout):
    """Those of the command in docs/verl.md, and then a small run's."""
    page = (Path(__file__).parents[3] / "docs/verl.md").read_text().replace("\\\n", "")
    command = shlex.split(re.search(r"^python -m verl\.trainer.*", page, re.MULTILINE)[0])
    small = "[--device,cpu,--threads,1,--kv-cache-tokens,4096]"
    rollout = {
        "dtype": "float32",
        "tensor_model_parallel_size": 1,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 256,
        "prompt_length": 64,
        "response_length": 160,
        "calculate_log_probs": True,
        "n_gpus_per_node": 2,
    } | rollout
    return [
        *(word for word in command if "=" in word),
        f"actor_rollout_ref.model.path={folder}",
        *(f"++actor_rollout_ref.rollout.{key}={value}" for key, value in rollout.items()),
        *(f"+{OURS}.{key}={v}" for key, v in (ours or {"python": PYTHON, "flags": small}).items()),
        *overrides,
    ]


def make_config(*args, **kwargs):
    configs = Path(verl.__file__).parent / "trainer/config"
    with hydra.initialize_config_dir(str(configs), version_base=None):
        return hydra.compose("ppo_trainer", make_overrides(*args, **kwargs))


async def generate(server, prompt=PROMPT, **params):
    params = {"logprobs": True, "max_tokens": 8, "ignore_eos": True} | params
    return await server.generate.remote(prompt_ids=prompt, sampling_params=params, request_id="r")


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


@CheckpointEngineRegistry.register("file")
class FileEngine(CheckpointEngine):
    """In the place of NCCL's. Like that, it yields views of a buffer that it uses again."""

    def __init__(self, bucket_size, path):
        self.path = path

    @classmethod
    def build_topology(cls, trainers, workers, metadata):
        return {}, {}

    def prepare(self): ...
    def init_process_group(self): ...
    def finalize(self): ...
    async def send_weights(self, weights, global_steps=None): ...

    async def receive_weights(self, global_steps=None):
        buffer = torch.empty(100_000)
        for name, tensor in torch.load(self.path).items():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


class RemoteTrainer:
    """In the place of a trainer's worker group, with `FileEngine`."""

    world_size = 1

    def __init__(self, model, path):
        self.model, self.path = model, path

    def update_weights(self, global_steps, mode):
        torch.save(self.model.state_dict(), self.path)
        return [ray.put({})]

    def execute_checkpoint_engine(self, *args, **kwargs):
        return [ray.put(None)]


class HybridTrainer(Worker):
    """Calls its rollout as verl's hybrid worker does. Each tensor takes both ranks to gather."""

    def __init__(self, config):
        super().__init__()
        torch.distributed.init_process_group("gloo")
        self.rollout = get_rollout_class(config.rollout.name, config.rollout.mode)(
            config=omega_conf_to_dataclass(config.rollout),
            model_config=omega_conf_to_dataclass(config.model),
            device_mesh=None,
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def hold(self, weights):
        self.weights = weights

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        def gathered():
            for name, tensor in self.weights.items():
                torch.distributed.all_reduce(half := tensor / 2)
                yield name, half

        await self.rollout.resume(tags=["weights"])
        await self.rollout.update_weights(
            gathered(), peft_config=None, base_sync_done=True, global_steps=global_steps
        )
        await self.rollout.resume(tags=["kv_cache"])


def client_of(replica):
    from rollout_client import RolloutClient

    contact = ray.get(replica.server_handle.contact.remote())
    return RolloutClient(contact.address, **contact.client_options)
