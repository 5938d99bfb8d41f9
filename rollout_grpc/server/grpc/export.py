"""The RPC that sends the served weights out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from rollout_grpc.backend import Backend
from rollout_grpc.v1 import rollout_pb2 as pb

# Well within the 4 MiB that a gRPC client takes by default.
_MESSAGE_BYTES = 1 << 20


class ExportMethods:
    _backend: Backend

    async def ExportWeights(
        self, request: pb.ExportWeightsRequest, context: object
    ) -> AsyncGenerator[pb.ExportWeightsResponse, None]:
        async with aclosing(self._backend.export_weights(request.adapter)) as pieces:
            async for file, data, version in pieces:
                for start in range(0, len(data) or 1, _MESSAGE_BYTES):
                    part = data[start : start + _MESSAGE_BYTES]
                    yield pb.ExportWeightsResponse(file=file, data=part, policy_version=version)
