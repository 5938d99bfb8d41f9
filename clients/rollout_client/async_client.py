"""The asyncio client."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self, TypeVar, Unpack

import grpc

from rollout_client import calls, many
from rollout_client.address import DEFAULT_ADDRESS
from rollout_client.calls import GenerateOptions
from rollout_client.connection import DEFAULT_RETRIES, DEFAULT_TIMEOUT, Connection
from rollout_client.episodes import AsyncEpisodes
from rollout_client.failures import explain_wait
from rollout_client.images import Image
from rollout_client.prompts import Prompt, TokenIds
from rollout_client.retries import DIAGNOSIS_SECONDS, Attempts, ReadyAttempts
from rollout_client.saving import save_weights
from rollout_client.security import Tls
from rollout_client.weights import push, verify
from rollout_client.weights.cancellation import run_off_loop
from rollout_client.weights.loading import load_message
from rollout_client.weights.options import LoadOptions, PushOptions, VerifyOptions, WeightSource
from rollout_grpc.core.control import DEFAULT_LEASE_SECONDS, SleepLevel
from rollout_grpc.core.errors import DeadlineExceededError, RolloutError
from rollout_grpc.core.generation import Sample
from rollout_grpc.core.info import AdapterInfo, ServerInfo
from rollout_grpc.core.scoring import Scores
from rollout_grpc.core.weights import WeightUpdate
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.generation import sample_from_message
from rollout_grpc.wire.info import info_from_message
from rollout_grpc.wire.scoring import scores_from_message
from rollout_grpc.wire.weights import update_from_message

_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")
_Value = TypeVar("_Value")


class AsyncRolloutClient(AsyncEpisodes):
    """`RolloutClient` for asyncio. Cancelling a task cancels its call on the server.

    It may be made outside a loop, and used on several.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = DEFAULT_RETRIES,
        token: str | None = None,
        tls: Tls | bool | None = None,
    ) -> None:
        self._connection = Connection(
            address, timeout=timeout, retries=retries, token=token, tls=tls
        )

    @property
    def address(self) -> str:
        return self._connection.address

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> tuple[Sample, ...]:
        """Samples `n` completions of one prompt: token ids, text or chat messages."""
        request = calls.generate_message(prompt, options, stream=False)
        return await self._generate(timeout, request)

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        per_prompt: Iterable[GenerateOptions] | None = None,
        max_concurrency: int | None = None,
        progress_bar: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[tuple[Sample, ...]]:
        """`generate` for each prompt, in order. The first failure stops the rest, and is raised.

        Prompt `i` gets the seed `seed + i`, and `per_prompt[i]` over the other options. `timeout`
        is each call's. The bar is shown by default on a terminal.
        """
        work = many.generating(prompts, options, per_prompt, max_concurrency, progress_bar)
        return await work.run_async(partial(self._generate, timeout))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[Sample, None]:
        """Like `generate`, but yields pieces as they are sampled. Closing it stops the samples."""
        request = calls.generate_message(prompt, options, stream=True)
        attempts = Attempts(self._connection, timeout, "sampling")
        method = self._connection.aio_stub.Generate
        return self._read(method, request, sample_from_message, attempts, live=True)

    async def score_top_k(
        self,
        token_ids: TokenIds,
        *,
        k: int = 0,
        start: int = 1,
        temperature: float = 1.0,
        min_policy_version: int = 0,
        adapter: str | None = None,
        images: Sequence[Image] | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Scores:
        """Scores each token from `start` on, and lists the `k` most likely ones in its place."""
        request = calls.score_message(
            token_ids, k, start, temperature, min_policy_version, adapter, images, request_id
        )
        return await self._score(timeout, request)

    async def score_many(
        self,
        sequences: Iterable[TokenIds],
        *,
        k: int = 0,
        start: int | Iterable[int] = 1,
        temperature: float = 1.0,
        min_policy_version: int = 0,
        adapter: str | None = None,
        images: Iterable[Sequence[Image] | None] | None = None,
        request_id: str | None = None,
        max_concurrency: int | None = None,
        progress_bar: bool | None = None,
        timeout: float | None = None,
    ) -> list[Scores]:
        """`score_top_k` for each sequence, in order. `images` has an entry each, as `start` may."""
        work = many.scoring(
            sequences,
            start,
            images,
            max_concurrency,
            progress_bar,
            k=k,
            temperature=temperature,
            min_policy_version=min_policy_version,
            adapter=adapter,
            request_id=request_id,
        )
        return await work.run_async(partial(self._score, timeout))

    async def push_weights(
        self, source: WeightSource, *, timeout: float | None = None, **options: Unpack[PushOptions]
    ) -> WeightUpdate:
        """Replaces the served weights, all or nothing. `source` is read on another thread."""
        return await run_off_loop(
            lambda stop: push.push_weights(
                self._connection, source, timeout=timeout, cancellation=stop, **options
            )
        )

    async def load_weights(
        self,
        path: str | os.PathLike[str],
        *,
        timeout: float | None = None,
        **options: Unpack[LoadOptions],
    ) -> WeightUpdate:
        """Has the server read a folder from under its --weights-root, all or nothing.

        `path` is the server's: absolute, or relative to that root. With `adapter`, it is a PEFT
        folder. The call returns once the new weights are served.
        """
        attempts = Attempts(self._connection, timeout, "loading weights", repeatable=False)
        request = load_message(path, **options)
        reply = await self._call(self._connection.aio_stub.LoadWeights, request, attempts)
        return update_from_message(reply.update)

    async def verify_weights(
        self,
        source: WeightSource,
        *,
        timeout: float | None = None,
        **options: Unpack[VerifyOptions],
    ) -> int:
        """Returns the served version if it is `source`, else raises `WeightMismatchError`."""
        return await run_off_loop(
            lambda stop: verify.verify_weights(
                self._connection, source, timeout=timeout, cancellation=stop, **options
            )
        )

    async def save_weights(
        self,
        folder: str | os.PathLike[str],
        *,
        adapter: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """Writes the served weights as a checkpoint, all or nothing, and returns their version.

        `folder` must be new or empty. With `adapter`, it gets that LoRA, as PEFT saves one.
        """
        return await run_off_loop(partial(save_weights, self._connection, folder, adapter, timeout))

    async def list_adapters(self, *, timeout: float | None = None) -> tuple[AdapterInfo, ...]:
        """The LoRA adapters that are loaded."""
        return (await self.info(timeout=timeout)).adapters

    async def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        """Forgets an adapter. Its samples end as aborted."""
        attempts = Attempts(self._connection, timeout, "unloading an adapter", repeatable=False)
        await self._call(
            self._connection.aio_stub.UnloadAdapter, calls.unload_message(name), attempts
        )

    async def pause(
        self, lease_seconds: float = DEFAULT_LEASE_SECONDS, *, timeout: float | None = None
    ) -> None:
        """Stops computing until `resume`, or until the lease runs out. Requests wait meanwhile."""
        attempts = Attempts(self._connection, timeout, "pausing")
        await self._call(
            self._connection.aio_stub.Pause, calls.pause_message(lease_seconds), attempts
        )

    async def resume(self, *, timeout: float | None = None) -> None:
        """Ends a pause, if there is one."""
        attempts = Attempts(self._connection, timeout, "resuming")
        await self._call(self._connection.aio_stub.Resume, pb.ResumeRequest(), attempts)

    async def abort(self, request_id: str, *, timeout: float | None = None) -> int:
        """Ends the calls with this id, and returns how many samples and scoring calls that was."""
        return await self._abort(calls.abort_message(request_id), timeout)

    async def abort_all(self, *, timeout: float | None = None) -> int:
        """Like `abort`, for every caller's calls. A sample returns what it has."""
        return await self._abort(pb.AbortRequest(all=True), timeout)

    async def sleep(self, level: int = SleepLevel.CACHE, *, timeout: float | None = None) -> None:
        """Frees the cache (level 1), or the weights too (2). Requests wait until it wakes."""
        attempts = Attempts(self._connection, timeout, "going to sleep")
        await self._call(self._connection.aio_stub.Sleep, calls.sleep_message(level), attempts)

    async def wake(self, *, timeout: float | None = None) -> None:
        """Ends a sleep of level 1. Only a whole `push_weights` ends one of level 2."""
        attempts = Attempts(self._connection, timeout, "waking")
        await self._call(self._connection.aio_stub.Wake, pb.WakeRequest(), attempts)

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The served model, the server's limits and its load."""
        return await self._info(Attempts(self._connection, timeout, "describing itself"))

    async def wait_until_ready(self, timeout: float | None = None) -> ServerInfo:
        """Waits until the server is there and has loaded its model."""
        return await self._info(ReadyAttempts(self._connection, timeout))

    async def close(self) -> None:
        """Cancels the calls that are under way, and disconnects."""
        await self._connection.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    async def _generate(
        self, timeout: float | None, request: pb.GenerateRequest
    ) -> tuple[Sample, ...]:
        attempts = Attempts(self._connection, timeout, "sampling")
        pieces = self._read(
            self._connection.aio_stub.Generate, request, sample_from_message, attempts
        )
        return calls.join_samples([piece async for piece in pieces])

    async def _score(self, timeout: float | None, request: pb.ScoreTopKRequest) -> Scores:
        attempts = Attempts(self._connection, timeout, "scoring")
        pieces = self._read(
            self._connection.aio_stub.ScoreTopK, request, scores_from_message, attempts
        )
        return calls.join_scores([piece async for piece in pieces])

    async def _info(self, attempts: Attempts) -> ServerInfo:
        method = self._connection.aio_stub.GetServerInfo
        return info_from_message(await self._call(method, pb.GetServerInfoRequest(), attempts))

    async def _explain(self, late: DeadlineExceededError, request: object) -> RolloutError:
        if not isinstance(request, calls.Read):
            return late
        attempts = Attempts(self._connection, DIAGNOSIS_SECONDS, "", repeatable=False)
        try:
            info = await self._info(attempts)
        except RolloutError:
            return late
        return explain_wait(late, info, request.adapter, request.min_policy_version)

    async def _abort(self, request: pb.AbortRequest, timeout: float | None) -> int:
        attempts = Attempts(self._connection, timeout, "aborting", repeatable=False)
        return (await self._call(self._connection.aio_stub.Abort, request, attempts)).aborted

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[_Request, _Reply]",
        request: _Request,
        attempts: Attempts,
    ) -> _Reply:
        while True:
            self._connection.check_open()
            try:
                with self._closing_is_an_error():
                    return await method(
                        request, timeout=attempts.remaining(), metadata=self._connection.metadata
                    )
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def _read(
        self,
        method: "grpc.aio.UnaryStreamMultiCallable[_Request, _Reply]",
        request: _Request,
        convert: Callable[[_Reply], _Value],
        attempts: Attempts,
        *,
        live: bool = False,
    ) -> AsyncGenerator[_Value, None]:
        """Unless `live`, replies are held until the call has ended, so any failure can retry."""
        delivered = False
        while True:
            self._connection.check_open()
            call = method(request, timeout=attempts.remaining(), metadata=self._connection.metadata)
            held = []
            try:
                with self._closing_is_an_error():
                    async for reply in call:
                        if live:
                            delivered = True
                            yield convert(reply)
                        else:
                            held.append(convert(reply))
            except grpc.RpcError as error:
                try:
                    pause = attempts.pause_after(error, delivered=delivered)
                except DeadlineExceededError as late:
                    raise await self._explain(late, request) from None
                await asyncio.sleep(pause)
            else:
                for value in held:
                    yield value
                return
            finally:
                call.cancel()

    @contextmanager
    def _closing_is_an_error(self) -> Iterator[None]:
        """Closing a channel raises CancelledError in tasks that nobody cancelled."""
        try:
            yield
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and not task.cancelling():
                self._connection.check_open()
            raise
