"""What every rank does alike: meet the others, and have transformers shard the model."""

import os
import sys
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import distributed
from transformers import PreTrainedConfig

from rollout_grpc.cluster.tensor_parallel.group import SILENT_SECONDS, Membership
from rollout_grpc.core.errors import StartupError
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.model.devices import pick_device, use_device

CPU_BACKEND = "single_threaded_gloo"
_OLDEST_TRANSFORMERS = "5.27"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def join(membership: Membership) -> EngineOptions:
    """Returns the options for the rank's engine."""
    if Version(transformers.__version__) < Version(_OLDEST_TRANSFORMERS):
        raise StartupError(
            f"--tensor-parallel needs transformers {_OLDEST_TRANSFORMERS} or newer, and this is "
            f"{transformers.__version__}."
        )
    device = _device_type(membership)
    use_device(torch.device(device, membership.rank))
    os.environ["LOCAL_RANK"] = str(membership.rank)  # transformers takes the device from it.
    # The ranks share a machine. Left alone, they would listen on its public address.
    os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    distributed.Backend.register_backend(CPU_BACKEND, _single_threaded_gloo, devices=["cpu"])
    meeting = os.path.join(membership.folder, "store")
    distributed.init_process_group(
        "nccl" if device == "cuda" else CPU_BACKEND,
        store=distributed.FileStore(meeting, membership.size),  # type: ignore[attr-defined]
        rank=membership.rank,
        world_size=membership.size,
        timeout=timedelta(seconds=SILENT_SECONDS),
    )
    # The tuned operators for CUDA would bypass the layers' exchanges.
    return replace(membership.options, portable=membership.options.portable or device == "cuda")


def load_options(size: int, config: PreTrainedConfig) -> dict[str, Any]:
    """The model's own plans. With a plan for experts, each rank holds whole experts."""
    from transformers.distributed.configuration_utils import DistributedConfig

    text = config.get_text_config()
    layers, experts = text.base_model_tp_plan, text.base_model_ep_plan
    if not (layers or experts):
        raise StartupError(
            f"transformers has no plan for sharding a {text.model_type!r} model. "
            "Leave --tensor-parallel out."
        )
    if any(
        name.endswith("q_proj") and style == "colwise" for name, style in (layers or {}).items()
    ):
        for name in ("num_attention_heads", "num_key_value_heads"):
            if isinstance(heads := getattr(text, name, None), int) and heads % size:
                raise StartupError(
                    f"--tensor-parallel is {size}, but must divide the model's {name}, {heads}."
                )
    plans = DistributedConfig(
        tp_size=size, tp_plan=None if layers else {}, ep_size=size if experts else 1
    )
    return {"distributed_config": plans}


def _single_threaded_gloo(store: object, rank: int, size: int, timeout: timedelta) -> Any:
    """torch's two worker threads write one string with no lock, which can corrupt the heap."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(interface=_LOOPBACK)]
    options._threads, options._timeout = 1, timeout
    return gloo(store, rank, size, options)


def _device_type(membership: Membership) -> str:
    wanted = pick_device(membership.options.device).type
    accelerator = torch.accelerator.current_accelerator()
    offered = accelerator.type if accelerator else "cpu"
    if wanted != offered or wanted not in ("cpu", "cuda"):
        raise StartupError(
            f"--tensor-parallel runs on cuda, or on cpu with a CPU build of torch. Here the device "
            f"is {wanted}, and transformers would shard over {offered}."
        )
    if wanted == "cuda" and torch.cuda.device_count() < membership.size:
        raise StartupError(
            f"--tensor-parallel is {membership.size}, but {torch.cuda.device_count()} GPUs are "
            "visible. Each rank needs its own."
        )
    return wanted
