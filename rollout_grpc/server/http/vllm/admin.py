"""vLLM's routes for changing what the server does."""

import asyncio
from typing import Annotated, Literal

from fastapi import Query
from pydantic import Field

from rollout_grpc.core.control import DEFAULT_LEASE_SECONDS, SleepLevel, check_lease
from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.server.http.folders import NO_NCCL
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.schemas import Items, Schema
from rollout_grpc.server.http.state import AppState, State

_POLL_SECONDS = 0.02


class UnloadAdapterRequest(Schema):
    lora_name: Annotated[str, Field(min_length=1)]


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


async def unload_lora_adapter(body: UnloadAdapterRequest, state: State) -> Json:
    name = await state.adapter_for(body.lora_name, may_come=False)
    await state.backend.unload_adapter(name or body.lora_name)
    return {"lora_name": body.lora_name}


async def nccl() -> None:
    """Always an error: weights arrive over gRPC."""
    raise PreconditionError(NO_NCCL)
