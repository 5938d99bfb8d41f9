"""The routes by which a client learns about the server."""

from importlib.metadata import version as installed_version

from fastapi import Request, Response

from rollout_grpc.core.adapters import MAX_ADAPTERS, MAX_RANK
from rollout_grpc.server import metrics
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.state import State

VLLM_VERSION = "0.32.0"
"""The release whose routes these follow. Clients decide by it what they may ask for."""


async def health(state: State) -> Response:
    """200 once the model is loaded, and 503 before that and while the server stops."""
    return Response()


async def is_sleeping(state: State) -> Json:
    return {"is_sleeping": bool((await state.backend.info()).sleep_level)}


async def is_paused(state: State) -> Json:
    return {"is_paused": (await state.backend.info()).paused}


async def prometheus(state: State) -> Response:
    body = state.metrics.render(await state.backend.info())
    return Response(body, media_type=metrics.CONTENT_TYPE)


async def openapi(request: Request) -> Json:
    return dict(request.app.openapi())


async def version() -> Json:
    return {"version": VLLM_VERSION, "rollout_grpc": installed_version("rollout-grpc")}


async def server_info(state: State) -> Json:
    """The parts of vLLM's configuration that clients ask for."""
    info = state.info
    loads_adapters = state.roots.adapters is not None
    lora = {"max_lora_rank": MAX_RANK, "max_loras": MAX_ADAPTERS} if loads_adapters else None
    return {
        "instance_id": info.instance_id,
        "vllm_config": {
            "model_config": {
                "model": info.model,
                "dtype": f"torch.{info.dtype}",
                "max_model_len": info.max_model_len,
                "logprobs_mode": "processed_logprobs",
                "return_sampling_mask": True,
            },
            "lora_config": lora,
            # An adapter reaches every replica, which is what clients want to know from it.
            "parallel_config": {"data_parallel_size": 1},
            # With None, TRL would tell its user to restart vLLM. This way it goes on to the NCCL
            # routes, whose answer names the way out.
            "weight_transfer_config": {"backend": "grpc"},
        },
    }
