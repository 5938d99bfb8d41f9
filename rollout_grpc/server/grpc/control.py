"""The RPCs by which an operator steers the server."""

from __future__ import annotations

from rollout_grpc.backend import Backend
from rollout_grpc.core.control import DEFAULT_LEASE_SECONDS, SleepLevel
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.limits import check_lengths
from rollout_grpc.v1 import rollout_pb2 as pb


class ControlMethods:
    _backend: Backend

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, context: object
    ) -> pb.UnloadAdapterResponse:
        await self._backend.unload_adapter(request.name)
        return pb.UnloadAdapterResponse()

    async def Pause(self, request: pb.PauseRequest, context: object) -> pb.PauseResponse:
        given = request.HasField("lease_seconds")
        await self._backend.pause(request.lease_seconds if given else DEFAULT_LEASE_SECONDS)
        return pb.PauseResponse()

    async def Resume(self, request: pb.ResumeRequest, context: object) -> pb.ResumeResponse:
        await self._backend.resume()
        return pb.ResumeResponse()

    async def Abort(self, request: pb.AbortRequest, context: object) -> pb.AbortResponse:
        check_lengths(request)
        if not (request.request_id or request.all):
            raise InvalidRequestError("Say what to abort: set request_id, or set all to true.")
        return pb.AbortResponse(aborted=await self._backend.abort(request.request_id or None))

    async def Sleep(self, request: pb.SleepRequest, context: object) -> pb.SleepResponse:
        if request.level not in pb.SleepLevel.values():
            raise InvalidRequestError(
                f"level is {request.level}, but a sleep level is 1 or 2.", "level"
            )
        await self._backend.sleep(SleepLevel(request.level) or SleepLevel.CACHE)
        return pb.SleepResponse()

    async def Wake(self, request: pb.WakeRequest, context: object) -> pb.WakeResponse:
        await self._backend.wake()
        return pb.WakeResponse()
