"""The routes to which trainers post a folder that they have written."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from rollout_grpc.core.control import DEFAULT_LEASE_SECONDS
from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.core.weights import InFlight
from rollout_grpc.server.folders import load_folder
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.schemas import Schema
from rollout_grpc.server.http.state import State

NO_NCCL = (
    "This is a rollout-grpc server, which takes weights over gRPC and not over NCCL. Import "
    "your trainer and its config from rollout_client.trl in place of trl, or call "
    "RolloutClient.push_weights."
)


class WeightDirRequest(Schema):
    weight_dir: str
    policy_version: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_nccl(cls, given: Any) -> Any:
        """vLLM has a route of this name too."""
        if isinstance(given, dict) and given.get("weight_dir") is None:
            raise PreconditionError(f"{NO_NCCL} To load a folder, give weight_dir.")
        return given


class FromDiskRequest(Schema):
    model_path: str
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    weight_version: Annotated[str, Field(pattern=r"^[0-9]{1,20}$")] | int | None = None
    # These change nothing: no later request reuses an earlier version's cache, a pause outlasts
    # an update, and graphs are kept valid.
    flush_cache: bool = True
    keep_pause: bool = False
    recapture_cuda_graph: bool = False
    torch_empty_cache: bool = False


class PauseRequest(Schema):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class LoadAdapterRequest(Schema):
    lora_name: Annotated[str, Field(min_length=1)]
    lora_path: str


async def update_weights(state: State, body: WeightDirRequest | None = None) -> Json:
    """prime-rl's route. Loads a checkpoint from under --weights-root. Samples go on."""
    if body is None:
        raise PreconditionError(NO_NCCL)
    update = await load_folder(
        state.backend.weights,
        state.roots.weights,
        body.weight_dir,
        policy_version=body.policy_version,
        field="weight_dir",
    )
    return {"status": "ok", "policy_version": update.policy_version}


async def pause_generation(state: State, body: PauseRequest | None = None) -> Json:
    """SGLang's route. Pauses until /continue_generation, or until the lease runs out."""
    await state.backend.pause(DEFAULT_LEASE_SECONDS)
    if body is None or body.mode == "abort":
        await state.backend.abort(None)
    return {"status": "ok"}


async def update_weights_from_disk(body: FromDiskRequest, state: State) -> Json:
    """SGLang's route. Loads a checkpoint from under --weights-root, once samples have ended.

    Those that a pause holds go on under the new weights, with their cache computed again.
    """
    paused = (await state.backend.info()).paused
    usual = InFlight.RECOMPUTE if paused else InFlight.DRAIN
    update = await load_folder(
        state.backend.weights,
        state.roots.weights,
        body.model_path,
        policy_version=None if body.weight_version is None else int(body.weight_version),
        in_flight=InFlight.ABORT if body.abort_all_requests else usual,
        field="model_path",
    )
    return {
        "success": True,
        "message": f"Serving version {update.policy_version}.",
        "num_paused_requests": 0,
        "policy_version": update.policy_version,
    }


async def load_lora_adapter(body: LoadAdapterRequest, state: State) -> Json:
    """Loads a PEFT folder from under --adapter-root, in place of any adapter of that name."""
    if body.lora_name.rstrip("/") == state.info.model.rstrip("/"):
        raise RequestError(
            "lora_name is the served model's own name. Take another.", field="lora_name"
        )
    update = await load_folder(
        state.backend.weights,
        state.roots.adapters,
        body.lora_path,
        adapter=body.lora_name,
        flag=state.roots.adapters_flag,
        field="lora_path",
    )
    return {"lora_name": body.lora_name, "policy_version": update.policy_version}
