"""One of verl's replicas: its workers, and a server on their devices."""

import asyncio
import logging
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.single_controller.ray import RayResourcePool, RayWorkerGroup
from verl.utils.device import get_resource_name
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from rollout_client.verl.server import ServerActor
from rollout_client.verl.settings import NAME, Settings, actor_name
from rollout_grpc.core.errors import InvalidRequestError

logger = logging.getLogger(__name__)

# Held requests count against an actor's limit. At the limit, the call that frees them would wait.
_CONCURRENCY = 1_000_000


class Replica(RolloutReplica):
    api_key: str | None = None
    """For the OpenAI API at `server_address`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (settings := Settings.of(self.config)).addresses:
            settings.running_server(self.replica_rank)
        elif self.nnodes > 1:
            raise InvalidRequestError(
                f"A server's ranks share one node, but rollout.tensor_model_parallel_size is "
                f"{self.world_size}, and a node has {self.gpus_per_node} GPUs."
            )
        elif (resource := get_resource_name()) != "GPU":
            raise InvalidRequestError(f"{NAME} runs on GPUs and CPUs, but verl uses {resource}s.")
        roles = {"reward": self.is_reward_model, "teacher": self.is_teacher_model}
        self._role = next((role for role, has_it in roles.items() if has_it), "policy")
        self._name = actor_name(self.replica_rank, self._role + self.name_suffix)

    def rollout_worker_use_gpu(self) -> bool:
        return get_resource_name() in ray.cluster_resources()

    async def init_standalone(self) -> None:
        """verl's own way insists on GPUs."""
        if self.rollout_worker_use_gpu():
            await super().init_standalone()
            return
        self.rollout_mode = RolloutMode.STANDALONE
        self.resource_pool = RayResourcePool([self.world_size], use_gpu=False, max_colocate_count=1)
        worker_class = self.get_ray_class_with_init_args()
        self.workers = RayWorkerGroup(self.resource_pool, worker_class, use_gpu=False).workers
        await self.launch_servers()

    async def launch_servers(self) -> None:
        places = await asyncio.gather(*(w.__ray_call__.remote(_place) for w in self.workers))
        node, host, _ = places[0]
        actor_class: Any = ray.remote(ServerActor)
        server = actor_class.options(
            name=self._name,
            max_concurrency=_CONCURRENCY,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(
            self.config,
            self.model_config,
            self.rollout_mode,
            self.replica_rank,
            is_policy=self._role == "policy",
        )
        contact = await server.start.remote(host, [gpu for *_, gpus in places for gpu in gpus])
        self.servers, self._server_handle = [server], server
        self._server_address, self.api_key = contact.http_address, contact.api_key

    async def start_profile(self, **_: Any) -> None:
        if self.config.profiler and self.config.profiler.enable:
            logger.warning("%s has no profiler, so verl's traces leave the rollout out.", NAME)

    async def stop_profile(self) -> None:
        pass


def _place(_worker: object) -> tuple[str, str, list[str]]:
    """A worker's node, that node's address, and the worker's GPUs."""
    context = ray.get_runtime_context()
    host = ray.util.get_node_ip_address().strip("[]")  # type: ignore[no-untyped-call]
    return context.get_node_id(), host, context.get_accelerator_ids().get("GPU", [])
