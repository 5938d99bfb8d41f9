"""vLLM's routes for changing what the server does."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Query
from pydantic import Field

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.control import DEFAULT_LEASE_SECONDS, SleepLevel, check_lease
from rollout_grpc.core.errors import PermissionDeniedError, PreconditionError
from rollout_grpc.core.peft_folders import CONFIG_FILE, TENSOR_FILE
from rollout_grpc.server.adapter_folders import load_adapter_folder
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.schemas import Items, Schema
from rollout_grpc.server.http.state import AppState, State
from rollout_grpc.server.own_thread import on_own_thread

_ADAPTER_FILES = CONFIG_FILE, TENSOR_FILE
_POLL_SECONDS = 0.02


class UnloadAdapterRequest(Schema):
    lora_name: Annotated[str, Field(min_length=1)]


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str


class AbortRequest(Schema):
    request_ids: Items[Annotated[str, Field(min_length=1)]] | None = None


async def pause(
    state: State,
    mode: Literal["abort", "keep", "wait"] = "abort",
    clear_cache: bool = True,
    lease_seconds: float = DEFAULT_LEASE_SECONDS,
) -> Json:
    """Pauses until /resume, or until the lease runs out. The defaults are vLLM's."""
    if mode == "wait":
        await _pause_when_idle(state, lease_seconds)
    else:
        await state.backend.pause(lease_seconds)
    if mode == "abort":
        await state.backend.abort(None)
    if clear_cache:
        await state.backend.reset_prefix_cache()
    return {"status": "paused"}


async def _pause_when_idle(state: AppState, lease_seconds: float) -> None:
    """New HTTP requests wait meanwhile. One that has no token yet stays queued for the resume."""
    check_lease(lease_seconds)
    backend = state.backend
    async with state.entrance:
        while True:
            before = await backend.info()
            if before.running_sequences and before.paused:
                raise PreconditionError(
                    "The server is paused, so its samples cannot end. Post to /resume first."
                )
            if not before.running_sequences:
                await backend.pause(lease_seconds)
                if not (await backend.info()).running_sequences:
                    return
                await backend.resume()
            await asyncio.sleep(_POLL_SECONDS)


async def resume(state: State) -> Json:
    await state.backend.resume()
    return {"status": "resumed"}


async def abort_requests(body: AbortRequest, state: State) -> Json:
    """Without `request_ids`, it aborts all."""
    if body.request_ids == []:  # vLLM would abort all.
        message = "Nothing was aborted, since request_ids is empty. Leave it out to abort all."
        return {"aborted": 0, "message": message}
    chosen = [None] if body.request_ids is None else body.request_ids
    return {"aborted": sum([await state.backend.abort(each) for each in chosen])}


async def sleep(state: State, level: Annotated[int, Query(ge=1, le=2)] = 1) -> Json:
    await state.backend.sleep(SleepLevel(level))
    return {"status": "asleep"}


async def wake_up(
    state: State, tags: Annotated[list[Literal["weights", "kv_cache"]] | None, Query()] = None
) -> Json:
    """The weights need no waking: a sleeping server takes an update."""
    if tags and "kv_cache" not in tags:
        return {"status": "asleep" if (await state.backend.info()).sleep_level else "awake"}
    await state.backend.wake()
    return {"status": "awake"}


async def reset_prefix_cache(state: State) -> Json:
    await state.backend.reset_prefix_cache()
    return {"success": True}


async def load_lora_adapter(body: LoadAdapterRequest, state: State) -> Json:
    """Loads a PEFT folder from under --adapter-root, in place of any adapter of that name."""
    if state.adapter_root is None:
        raise PreconditionError(
            "This server loads no adapter by path. Start it with --adapter-root FOLDER, or send "
            "the adapter over gRPC."
        )
    if body.lora_name.rstrip("/") == state.info.model.rstrip("/"):
        raise RequestError(
            "lora_name is the served model's own name. Take another.", field="lora_name"
        )
    folder = await on_own_thread(_confined, state.adapter_root, body.lora_path)
    update = await load_adapter_folder(state.backend.weights, body.lora_name, folder)
    return {"lora_name": body.lora_name, "policy_version": update.policy_version}


async def unload_lora_adapter(body: UnloadAdapterRequest, state: State) -> Json:
    name = await state.adapter_for(body.lora_name, may_come=False)
    await state.backend.unload_adapter(name or body.lora_name)
    return {"lora_name": body.lora_name}


async def nccl() -> None:
    """Always an error: weights arrive over gRPC."""
    raise PreconditionError(
        "This is a rollout-grpc server, which takes weights over gRPC and not over NCCL. Import "
        "your trainer and its config from rollout_client.trl in place of trl, or call "
        "RolloutClient.push_weights."
    )


def _confined(root: Path, given: str) -> Path:
    """The answer is the same whether or not a path outside exists."""
    try:
        folder = Path(os.path.realpath(root / given))
        paths = [folder, *(Path(os.path.realpath(folder / name)) for name in _ADAPTER_FILES)]
    except (ValueError, OSError):
        raise RequestError(f"lora_path {quoted(given)} is not a path.", field="lora_path") from None
    if not all(path.is_relative_to(root) for path in paths):
        raise PermissionDeniedError(
            f"lora_path {quoted(given)} leads out of --adapter-root. Put the adapter's files "
            "under that folder."
        )
    for name, path in zip(_ADAPTER_FILES, paths[1:], strict=True):
        if not os.path.isfile(path):
            raise RequestError(f"lora_path {quoted(given)} has no {name}.", field="lora_path")
    return folder
