"""A server's episodes: their keys, their limits, and how long each is kept."""

import asyncio
import hmac
import re
import secrets
from functools import partial
from typing import NamedTuple

from rollout_grpc.backend import Backend
from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.episodes import EpisodeRequest
from rollout_grpc.core.errors import OverloadedError, PreconditionError, UnauthenticatedError
from rollout_grpc.episodes.episode import CLOSED, OpenEpisode, Record

KEY_PATTERN = re.compile("episode-[0-9a-f]{48}")
MAX_OPEN_EPISODES = 16_384
MAX_OPEN_BYTES = 4 << 30
"""Of the records of all open episodes."""
CLOSED_SECONDS = 600.0
MAX_CLOSED_EPISODES = 65_536
MAX_CLOSED_BYTES = 512 << 20
"""A closed record is kept, within these three limits, so that a close can be repeated."""


class _Open(NamedTuple):
    episode: OpenEpisode
    key: bytes


class _Closed(NamedTuple):
    record: Record
    timer: asyncio.TimerHandle


class EpisodeStore:
    """It lives in the API server, so episodes outlast a replica. Use it on the event loop."""

    def __init__(self) -> None:
        self._id_prefix = f"{secrets.token_hex(4)}-"
        self._open: dict[str, _Open] = {}
        self._closed: dict[str, _Closed] = {}
        self._open_bytes = self._closed_bytes = 0

    def open(self, request: EpisodeRequest, backend: Backend) -> tuple[str, str]:
        """Returns the episode's id and its key."""
        if len(self._open) >= MAX_OPEN_EPISODES:
            raise OverloadedError(
                f"The server has {len(self._open):,} open episodes, which is its limit. Close "
                "those that are done, or open them with a shorter idle_seconds."
            )
        id, key = self._id_prefix + secrets.token_hex(12), f"episode-{secrets.token_hex(24)}"
        episode = OpenEpisode(
            id, request, backend, reserve=self._reserve, expire=partial(self._end, id)
        )
        self._open[id] = _Open(episode, key.encode())
        return id, key

    def find(self, id: str, key: str) -> OpenEpisode:
        if id not in self._open:
            raise PreconditionError(CLOSED) if id in self._closed else self._lost(id)
        episode, expected = self._open[id]
        if not hmac.compare_digest(key.encode(errors="replace"), expected):
            raise UnauthenticatedError(
                "The API key is missing, or is not this episode's. Use the api_key that came with "
                "the base URL."
            )
        return episode

    async def close(self, id: str) -> Record:
        if id in self._closed:
            return self._closed[id].record
        if id not in self._open:
            raise self._lost(id)
        episode = self._open[id].episode
        record = self._end(id)
        timer = asyncio.get_running_loop().call_later(CLOSED_SECONDS, self._forget, id)
        self._closed[id] = _Closed(record, timer)
        self._closed_bytes += record.nbytes
        while self._closed_bytes > MAX_CLOSED_BYTES or len(self._closed) > MAX_CLOSED_EPISODES:
            self._forget(next(iter(self._closed)))
        await episode.abort_calls()
        return record

    def _end(self, id: str) -> Record:
        record = self._open.pop(id).episode.close()
        self._open_bytes -= record.nbytes
        return record

    def _forget(self, id: str) -> None:
        record, timer = self._closed.pop(id)
        timer.cancel()
        self._closed_bytes -= record.nbytes

    def _reserve(self, nbytes: int) -> None:
        if self._open_bytes + nbytes > MAX_OPEN_BYTES:
            raise OverloadedError(
                f"The open episodes hold {self._open_bytes:,} bytes, and the limit is "
                f"{MAX_OPEN_BYTES:,}. Close those that are done."
            )
        self._open_bytes += nbytes

    def _lost(self, id: str) -> PreconditionError:
        if id.startswith(self._id_prefix):
            cause = "It had no call for its idle_seconds, or its record was dropped after its close"
        else:
            cause = "The server has restarted since it was opened, or it is another server's"
        return PreconditionError(
            f"The episode {quoted(id)} is lost. {cause}. Run the agent again in a new episode."
        )
