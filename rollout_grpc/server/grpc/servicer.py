"""The RPCs, as translations between messages and the backend."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from rollout_grpc.backend import Backend
from rollout_grpc.server.grpc import chat
from rollout_grpc.server.grpc.control import ControlMethods
from rollout_grpc.server.grpc.episodes import EpisodeHost, EpisodeMethods
from rollout_grpc.server.grpc.export import ExportMethods
from rollout_grpc.server.grpc.relay import RelayMethods
from rollout_grpc.server.grpc.weights import WeightMethods
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.generation import generate_request_from_message, sample_to_messages
from rollout_grpc.wire.info import info_to_message
from rollout_grpc.wire.scoring import score_request_from_message, scores_to_messages


class Servicer(WeightMethods, RelayMethods, ControlMethods, EpisodeMethods, ExportMethods):
    """Each method is named for its RPC, and fails by raising a `RolloutError`."""

    _backend: Backend

    def __init__(
        self, backend: Backend, host: EpisodeHost | None = None, weights_root: Path | None = None
    ) -> None:
        super().__init__(backend, weights_root)
        self._host = host

    async def Generate(
        self, request: pb.GenerateRequest, context: object
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        value = generate_request_from_message(request)
        async with aclosing(chat.generate(self._backend, value)) as pieces:
            async for piece in pieces:
                for message in sample_to_messages(piece):
                    yield message

    async def ScoreTopK(
        self, request: pb.ScoreTopKRequest, context: object
    ) -> AsyncGenerator[pb.ScoreTopKResponse, None]:
        async with aclosing(self._backend.score(score_request_from_message(request))) as pieces:
            async for piece in pieces:
                for message in scores_to_messages(piece):
                    yield message

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: object
    ) -> pb.GetServerInfoResponse:
        return info_to_message(await self._backend.info())
