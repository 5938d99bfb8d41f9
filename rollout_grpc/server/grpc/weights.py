"""The RPCs that take and describe weights."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import grpc

from rollout_grpc.backend import OpenUpdate, Weights
from rollout_grpc.core.cuda_driver import GpuBytes
from rollout_grpc.core.errors import ConflictError, CorruptUpdateError, InvalidRequestError
from rollout_grpc.core.limits import check_limit
from rollout_grpc.core.weights import MAX_SLICES, MAX_TENSORS, Batch, Manifest, WeightUpdate
from rollout_grpc.server.folders import load_folder
from rollout_grpc.server.grpc.gpu_buffer import GpuBuffer, GpuBuffers
from rollout_grpc.server.grpc.senders import Senders
from rollout_grpc.server.own_thread import on_own_thread
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire import cuda_ipc, relay
from rollout_grpc.wire.chunks import (
    MAX_BATCH_ENTRIES,
    batch_from_message,
    chunk_from_message,
    parse_bounded_request,
)
from rollout_grpc.wire.shared_memory import RESPONSE_HEADER, Ring
from rollout_grpc.wire.weights import (
    in_flight_from_message,
    manifest_from_message,
    served_weights_to_messages,
    spec_from_message,
    update_to_message,
)

# These take their requests as bytes, so that tensor data is not copied on the way in.
UNPARSED_RPCS = {"StreamWeights"}

# As long as it takes to give up on a peer that answers no pings.
STALL_SECONDS = 60.0

_ORDER = "An update is one manifest, its chunks or batches, and one commit."


class _Backend(Protocol):
    @property
    def weights(self) -> Weights: ...


class WeightMethods:
    def __init__(self, backend: _Backend, root: Path | None = None) -> None:
        self._backend, self._root = backend, root
        self._senders = Senders()
        self._gpu_buffers = GpuBuffers()

    async def StreamWeights(
        self, requests: AsyncIterator[bytes], context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.StreamWeightsResponse:
        requests = aiter(requests)
        manifest, message = await on_own_thread(_manifest, await _next_message(requests) or b"")
        weights = self._backend.weights
        wants_gpu = message.want_cuda_ipc and message.sender == 0  # There is one buffer.
        async with (
            self._senders.begin(weights, manifest, message.sender) as update,
            _shared_memory(message.want_shared_memory) as ring,
            self._gpu_buffers.lend(weights.gpu if ring and wants_gpu else None) as gpu,
        ):
            headers = [(RESPONSE_HEADER, ring.name if ring else "")]
            headers += [(cuda_ipc.RESPONSE_HEADER, gpu.offer)] if gpu.offer else []
            headers += [(relay.RESPONSE_HEADER, "1")] if weights.relays else []
            await context.send_initial_metadata(headers)
            return update_to_message(await _receive(requests, update, ring, gpu))

    async def LoadWeights(
        self, request: pb.LoadWeightsRequest, context: object
    ) -> pb.LoadWeightsResponse:
        update = await load_folder(
            self._backend.weights,
            self._root,
            request.path,
            adapter=request.adapter,
            policy_version=request.policy_version if request.HasField("policy_version") else None,
            partial=request.partial,
            in_flight=in_flight_from_message(request.in_flight),
        )
        return pb.LoadWeightsResponse(update=update_to_message(update))

    async def DescribeWeights(
        self, request: pb.DescribeWeightsRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[pb.DescribeWeightsResponse]:
        check_limit("slices", len(request.slices), MAX_SLICES, "entries", "Ask in several calls.")
        if request.slices and request.adapter:
            raise InvalidRequestError("slices are of the model's own tensors. Leave adapter unset.")
        weights = await self._backend.weights.describe(
            digests=request.digests,
            adapter=request.adapter,
            checkpoint=request.checkpoint,
            slices=tuple(map(spec_from_message, request.slices)),
        )
        for message in served_weights_to_messages(weights):
            yield message


def _manifest(raw: bytes) -> tuple[Manifest, pb.WeightManifest]:
    first, _ = parse_bounded_request(raw, MAX_TENSORS)
    if not first.HasField("manifest"):
        raise InvalidRequestError(f"The stream does not begin with a manifest. {_ORDER}")
    return manifest_from_message(first.manifest), first.manifest


async def _next_message(requests: AsyncIterator[bytes]) -> bytes | None:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await anext(requests, None)
    except TimeoutError:
        raise ConflictError(
            f"The sender was silent for {STALL_SECONDS:g} s, so its update lost its turn. "
            "Send it again, from a source that is ready."
        ) from None


async def _receive(
    requests: AsyncIterator[bytes], update: OpenUpdate, ring: Ring | None, gpu: GpuBuffer
) -> WeightUpdate:
    """Each message is read while the one before it is being staged."""
    used_ring = used_gpu = False
    staging: asyncio.Task[None] | None = None
    try:
        while (raw := await _next_message(requests)) is not None:
            if staging:
                await staging
            elif ring:
                ring.unlink()  # A sender that could attach has done so by now.
            request, data = parse_bounded_request(raw, MAX_BATCH_ENTRIES)
            if request.HasField("commit"):
                await gpu.free()  # A sender closes it before it commits.
                return replace(await update.commit(), shared_memory=used_ring, cuda_ipc=used_gpu)
            used_ring |= request.batch.HasField("slot")
            used_gpu |= any(chunk.on_gpu for chunk in request.batch.chunks)
            staging = asyncio.create_task(_stage(request, data, update, ring, gpu.memory))
        if staging:
            await staging
    finally:
        if staging and not staging.cancel() and not staging.cancelled():
            staging.exception()  # Marks as seen the failure of a call that was cancelled anyway.
    # A dead or cancelled sender's stream also ends as if it were finished.
    raise CorruptUpdateError(f"The stream ended without a commit. {_ORDER}")


async def _stage(
    request: pb.StreamWeightsRequest,
    data: memoryview | None,
    update: OpenUpdate,
    ring: Ring | None,
    gpu_buffer: GpuBytes | None,
) -> None:
    batch = request.batch
    match request.WhichOneof("part"):
        case "chunk":
            await update.write(Batch(chunks=(chunk_from_message(request.chunk),)))
        case "batch" if not batch.HasField("slot"):
            await update.write(batch_from_message(batch, data or memoryview(batch.data)))
        case "batch" if ring:
            payload = ring.slot(batch.slot)
            gpu_slot = cuda_ipc.slot_of(gpu_buffer, batch.slot) if gpu_buffer else None
            await update.write(batch_from_message(batch, payload, gpu_slot))
            ring.mark_free(batch.slot)
        case "batch":
            raise InvalidRequestError("A batch names a slot, but this call has no shared memory.")
        case part:
            fault = "a second manifest" if part else "an empty message"
            raise InvalidRequestError(f"The stream has {fault}. {_ORDER}")


@contextlib.asynccontextmanager
async def _shared_memory(wanted: bool) -> AsyncIterator[Ring | None]:
    if not wanted:
        yield None
        return
    creation = on_own_thread(Ring.create)
    try:
        yield await asyncio.shield(creation)
    except BaseException:
        # As a callback, this also covers a call that is cancelled while its ring is being made.
        creation.add_done_callback(_discard)
        raise


def _discard(creation: asyncio.Future[Ring | None]) -> None:
    if ring := creation.result():
        ring.discard()
