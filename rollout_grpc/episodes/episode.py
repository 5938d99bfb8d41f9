"""One open episode: the request for each of the agent's calls, and the record of their replies."""

import asyncio
import contextlib
import pickle
import random
from array import array
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rollout_grpc.backend import Backend
from rollout_grpc.core.chat import Chat
from rollout_grpc.core.episodes import EpisodeRequest, RecordedTurn
from rollout_grpc.core.errors import PreconditionError, RolloutError
from rollout_grpc.core.generation import (
    FinishReason,
    GenerateRequest,
    Sample,
    SamplingParams,
    TopLogprobs,
)
from rollout_grpc.core.limits import MAX_STOP_CHARACTERS
from rollout_grpc.episodes.continuation import image_tokens, tokens_after
from rollout_grpc.episodes.history import History
from rollout_grpc.episodes.rows import Prompt, Reply, Rows
from rollout_grpc.tokenization.chat_format import Json

MAX_EPISODE_BYTES = 256 << 20
MAX_ERRORS = 8
_ERROR_CHARACTERS = 500
_STOP_TOKENS = 4 * MAX_STOP_CHARACTERS  # A character has at most four bytes.
CLOSED = "The episode has been closed, and takes no more calls."
# What `Rows` and this module hold beside the pickled turns.
_TOKEN_BYTES, _MESSAGE_BYTES, _TURN_BYTES = 4, 200, 1000


@dataclass(slots=True)
class Record:
    """Turns are held pickled, which takes a tenth of the memory and tells its own size."""

    pickles: list[bytes] = field(default_factory=list)
    unfinished_samples: int = 0
    errors: list[str] = field(default_factory=list)
    nbytes: int = 0

    def turns(self) -> Iterator[RecordedTurn]:
        return map(pickle.loads, self.pickles)


class OpenEpisode:
    """Implements `Conversation`, on the event loop."""

    def __init__(
        self,
        id: str,
        request: EpisodeRequest,
        backend: Backend,
        *,
        reserve: Callable[[int], None],
        expire: Callable[[], object],
    ) -> None:
        """`reserve` takes memory from the server's share, or raises."""
        self._id, self._request, self._backend = id, request, backend
        self._reserve, self._expire = reserve, expire
        self._rows, self.record = Rows(), Record()
        self._calls = 0
        self._running: set[_Call] = set()
        self._closed = False
        self._wait_for_calls()

    @contextlib.asynccontextmanager
    async def turn(self, chat: Chat) -> AsyncIterator["_Call"]:
        self._check_open()
        call = _Call(self, self._calls, chat.n)
        self._calls += 1
        self._running.add(call)
        self._idle.cancel()
        try:
            await asyncio.to_thread(self._prepare, call, chat)
            self._check_open()
            yield call
        except BaseException:
            if not self._closed:
                self.record.unfinished_samples += call.unrecorded
            raise
        finally:
            self._running.remove(call)
            if not (self._running or self._closed):
                self._wait_for_calls()

    def failed(self, error: Exception) -> None:
        errors = self.record.errors
        text = str(error)[:_ERROR_CHARACTERS].encode(errors="replace").decode()
        if not self._closed and text not in errors and len(errors) < MAX_ERRORS:
            errors.append(text)

    def close(self) -> Record:
        """The record is final from here on."""
        self._closed = True
        self._idle.cancel()
        self.record.unfinished_samples += sum(call.unrecorded for call in self._running)
        return self.record

    async def abort_calls(self) -> None:
        """They would fail at their end anyway. This saves the work until then."""
        if self._running:
            with contextlib.suppress(RolloutError):
                await self._backend.abort(self._id)

    def add(self, call: "_Call", sample: Sample, message: Json) -> None:
        self._check_open()
        if not sample.token_ids:  # It was aborted before its first token.
            self.record.unfinished_samples += 1
            return
        request = call.request
        token_ids = sample.prompt_token_ids if request.images else request.prompt_token_ids
        prompt = Prompt(call.history, call.parent, array("I", token_ids), len(request.images))
        row, branch = self._rows.place(prompt)
        turn = RecordedTurn(
            row=row.number,
            call=call.number,
            temperature=request.sampling.temperature,
            sample=self._trimmed(sample, token_ids, len(row.token_ids)),
            images=request.images[row.images :],
            branch=branch,
        )
        pickled = pickle.dumps(turn)
        tokens = len(turn.sample.prompt_token_ids) + len(sample.token_ids)
        messages = self._rows.unseen_messages(call.history)
        self._take(len(pickled) + _TOKEN_BYTES * tokens + _MESSAGE_BYTES * messages + _TURN_BYTES)
        self._rows.add(row, prompt, sample, message, self._sampled_stops(request, sample))
        self.record.pickles.append(pickled)

    def _prepare(self, call: "_Call", chat: Chat) -> None:
        asked = self._request
        call.history = History.of(chat)
        call.parent = self._rows.last_reply_in(call.history)
        exact = None if asked.render_history else self._continued(chat, call.history, call.parent)
        codec = self._backend.codec
        call.request = GenerateRequest(
            prompt_token_ids=exact or codec.encode_chat(chat.messages, **chat.template_options),
            images=chat.images,
            n=chat.n,
            sampling=self._sampling(chat.sampling, call.number),
            adapter=asked.adapter,
            min_policy_version=asked.min_policy_version,
            top_logprobs=asked.top_logprobs,
            return_sampling_mask=asked.return_sampling_mask,
            return_raw_logprobs=asked.return_raw_logprobs,
            return_entropy=asked.return_entropy,
            return_routed_experts=asked.return_routed_experts,
            # Only the backend knows the tokens of the images.
            return_prompt_token_ids=bool(chat.images),
            request_id=self._id,
        )

    def _continued(
        self, chat: Chat, history: History, parent: Reply | None
    ) -> tuple[int, ...] | None:
        if parent is None:
            return None
        codec, token_ids = self._backend.codec, parent.token_ids
        if chat.images and parent.follows_sampled(image_tokens(codec)):
            return None  # The model would look for a further image there.
        if parent.position == history.reply_position:
            return token_ids
        rest = tokens_after(codec, chat, parent.position, token_ids[-1], stopped=parent.stopped)
        return None if rest is None else token_ids + rest

    def _sampling(self, agents: SamplingParams, call: int) -> SamplingParams:
        ours = self._request.sampling
        changes: dict[str, Any] = {name: getattr(ours, name) for name in self._request.overridden}
        if limit := min(filter(None, (ours.max_tokens, agents.max_tokens)), default=None):
            changes["max_tokens"] = limit
            changes["min_tokens"] = min(limit, changes.get("min_tokens", agents.min_tokens))
        if changes.get("seed") is not None:
            # With one seed, a retry would repeat its reply, and turns would share their luck.
            changes["seed"] = random.Random(f"{ours.seed} {call}").getrandbits(64)
        return replace(agents, **changes)

    def _sampled_stops(self, request: GenerateRequest, sample: Sample) -> list[str]:
        """The stop strings that are in the sample's tokens, although its text ends before them."""
        if not request.sampling.stop or sample.finish_reason is not FinishReason.STOP:
            return []
        text = self._backend.codec.vocabulary.decode(list(sample.token_ids[-_STOP_TOKENS:]))
        return [stop for stop in request.sampling.stop if stop in text]

    def _trimmed(self, sample: Sample, prompt: tuple[int, ...], held: int) -> Sample:
        """Without what the row holds, and what only the agent has asked for."""
        asked, k = self._request, self._request.top_logprobs
        tops = sample.top_logprobs if k else ()
        return replace(
            sample,
            prompt_token_ids=prompt[held:],
            routed_experts=sample.routed_experts[max(held - 1, 0) :],
            top_logprobs=tuple(TopLogprobs(top.token_ids[:k], top.logprobs[:k]) for top in tops),
            sampling_masks=sample.sampling_masks if asked.return_sampling_mask else (),
            raw_logprobs=sample.raw_logprobs if asked.return_raw_logprobs else (),
            entropies=sample.entropies if asked.return_entropy else (),
        )

    def _take(self, nbytes: int) -> None:
        if (total := self.record.nbytes + nbytes) > MAX_EPISODE_BYTES:
            raise PreconditionError(
                f"With this reply the episode's record would take {total:,} bytes, but the limit "
                f"is {MAX_EPISODE_BYTES:,}. Close the episode, which has every earlier reply."
            )
        self._reserve(nbytes)
        self.record.nbytes = total

    def _check_open(self) -> None:
        if self._closed:
            raise PreconditionError(CLOSED)

    def _wait_for_calls(self) -> None:
        loop = asyncio.get_running_loop()
        self._idle = loop.call_later(self._request.idle_seconds, self._expire)


@dataclass(eq=False)
class _Call:
    """Implements `Turn`."""

    episode: OpenEpisode
    number: int
    unrecorded: int
    history: History = field(init=False)
    parent: Reply | None = field(init=False)
    request: GenerateRequest = field(init=False)

    def record(self, sample: Sample, message: Json) -> None:
        self.episode.add(self, sample, message)
        self.unrecorded -= 1
