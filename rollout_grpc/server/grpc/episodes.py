"""The RPCs that open and close episodes."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Protocol

from rollout_grpc.backend import Backend
from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.episodes import EpisodeRequest
from rollout_grpc.core.errors import InvalidRequestError, PreconditionError
from rollout_grpc.episodes.store import EpisodeStore
from rollout_grpc.v1 import episodes_pb2 as pb
from rollout_grpc.wire.episodes import episode_request_from_message, record_to_messages


class EpisodeHost(Protocol):
    episodes: EpisodeStore

    async def url_for_episodes(self) -> str:
        """Of the HTTP server at which agents reach them."""


class EpisodeMethods:
    _backend: Backend
    _host: EpisodeHost | None

    async def OpenEpisode(
        self, request: pb.OpenEpisodeRequest, context: object
    ) -> pb.OpenEpisodeResponse:
        host, value = self._episode_host(), episode_request_from_message(request)
        await self._check_policy(value)
        url = await host.url_for_episodes()
        id, key = host.episodes.open(value, self._backend)
        return pb.OpenEpisodeResponse(
            episode_id=id, base_url=f"{url}/episodes/{id}/v1", api_key=key
        )

    async def CloseEpisode(
        self, request: pb.CloseEpisodeRequest, context: object
    ) -> AsyncGenerator[pb.CloseEpisodeResponse, None]:
        if not request.episode_id:
            raise InvalidRequestError("episode_id is empty.", "episode_id")
        record = await self._episode_host().episodes.close(request.episode_id)
        for message in record_to_messages(record.turns(), record.unfinished_samples, record.errors):
            yield message

    async def _check_policy(self, request: EpisodeRequest) -> None:
        """Otherwise the agent would get the error, and its author never named an adapter."""
        if request.adapter and not request.min_policy_version:
            loaded = (adapter.name for adapter in (await self._backend.info()).adapters)
            if request.adapter not in loaded:
                raise InvalidRequestError(
                    f"The adapter {quoted(request.adapter)} is not loaded. Push it first, or set "
                    "min_policy_version, so that the agent's calls wait for it.",
                    "adapter",
                )

    def _episode_host(self) -> EpisodeHost:
        if self._host is None:
            raise PreconditionError("This server has no HTTP API, which episodes need.")
        return self._host
