"""Opening and closing episodes, for both clients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict, Unpack
from urllib.parse import urlsplit

from rollout_client.address import TLS_PREFIX
from rollout_client.calls import join_samples
from rollout_client.connection import Connection
from rollout_client.options import plain_options
from rollout_client.prompts import TokenIds, as_text
from rollout_client.retries import Attempts
from rollout_grpc.core.episodes import Episode, EpisodeRecord, EpisodeRequest
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.v1 import episodes_pb2 as pb
from rollout_grpc.v1.episodes_pb2_grpc import EpisodeServiceStub
from rollout_grpc.wire.episodes import episode_request_to_message, record_from_messages

_SAMPLING_OPTIONS = frozenset(field.name for field in fields(SamplingParams))
_EVERY_ADDRESS = ("0.0.0.0", "::")


class EpisodeOptions(TypedDict, total=False):
    """The options of `open_episode`. A sampling option that is given replaces the agent's."""

    adapter: str | None
    """Every call samples through this LoRA adapter, whatever model the agent names."""
    min_policy_version: int | None
    """Every call waits until the served policy is at least this version."""
    max_tokens: int | None
    """The most for each reply. An agent may ask for fewer."""
    seed: int | None
    """Each call gets a seed of its own, from this one and the call's number."""
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    bad_words: str | Sequence[str] | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: TokenIds | None
    ignore_eos: bool | None
    top_logprobs: int | None
    return_sampling_mask: bool | None
    return_raw_logprobs: bool | None
    return_entropy: bool | None
    return_routed_experts: bool | None
    render_history: bool | None
    """Render every history by the chat template, and do not use the sampled ids again."""
    idle_seconds: float | None
    """The episode is lost after so long without a call. Default: an hour."""


class Episodes:
    """A part of `RolloutClient`."""

    _connection: Connection
    _call: Callable[..., Any]
    _read: Callable[..., Any]

    def open_episode(
        self, *, timeout: float | None = None, **options: Unpack[EpisodeOptions]
    ) -> Episode:
        """Returns a base URL and a key, at which an agent's calls are recorded for training."""
        request = _open_message(options)
        attempts = Attempts(self._connection, timeout, "opening an episode")
        method = EpisodeServiceStub(self._connection.channel).OpenEpisode
        return _episode(self._call(method, request, attempts), self._connection.address)

    def close_episode(self, id: str, *, timeout: float | None = None) -> EpisodeRecord:
        """Ends the episode and its open calls, and returns its rows. It can be repeated."""
        request = _close_message(id)
        attempts = Attempts(self._connection, timeout, "closing an episode")
        method = EpisodeServiceStub(self._connection.channel).CloseEpisode
        messages = list(self._read(method, request, lambda message: message, attempts))
        return record_from_messages(messages, join_samples)


class AsyncEpisodes:
    """A part of `AsyncRolloutClient`."""

    _connection: Connection
    _call: Callable[..., Any]
    _read: Callable[..., Any]

    async def open_episode(
        self, *, timeout: float | None = None, **options: Unpack[EpisodeOptions]
    ) -> Episode:
        """Returns a base URL and a key, at which an agent's calls are recorded for training."""
        request = _open_message(options)
        attempts = Attempts(self._connection, timeout, "opening an episode")
        method = EpisodeServiceStub(self._connection.aio_channel).OpenEpisode
        return _episode(await self._call(method, request, attempts), self._connection.address)

    async def close_episode(self, id: str, *, timeout: float | None = None) -> EpisodeRecord:
        """Ends the episode and its open calls, and returns its rows. It can be repeated."""
        request = _close_message(id)
        attempts = Attempts(self._connection, timeout, "closing an episode")
        method = EpisodeServiceStub(self._connection.aio_channel).CloseEpisode
        messages = self._read(method, request, lambda message: message, attempts)
        return record_from_messages([message async for message in messages], join_samples)


def _open_message(options: EpisodeOptions) -> pb.OpenEpisodeRequest:
    if unknown := options.keys() - EpisodeOptions.__optional_keys__:
        known = ", ".join(EpisodeOptions.__annotations__)
        raise TypeError(f"There is no option {min(unknown)!r}. The options are {known}, timeout.")
    given = plain_options(options)
    if (render := given.pop("render_history", False)) not in (True, False):
        raise InvalidRequestError(f"render_history must be True or False, not {render!r}.")
    overridden = _SAMPLING_OPTIONS & set(given)
    sampling = SamplingParams(**{name: given.pop(name) for name in overridden})
    return episode_request_to_message(
        EpisodeRequest(
            sampling=sampling, overridden=overridden, render_history=bool(render), **given
        )
    )


def _close_message(id: str) -> pb.CloseEpisodeRequest:
    return pb.CloseEpisodeRequest(episode_id=as_text("The episode's id", id))


def _episode(message: pb.OpenEpisodeResponse, address: str) -> Episode:
    """A server that listens on every address cannot know by which of them it is reached."""
    url = urlsplit(message.base_url)
    if url.hostname in _EVERY_ADDRESS:
        host = address.removeprefix(TLS_PREFIX).rpartition(":")[0]
        url = url._replace(netloc=f"{host}:{url.port}")
    return Episode(id=message.episode_id, base_url=url.geturl(), api_key=message.api_key)
