"""The blocking client."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Self, TypeVar, Unpack

import grpc

from rollout_client import calls, many
from rollout_client.address import DEFAULT_ADDRESS
from rollout_client.calls import GenerateOptions
from rollout_client.connection import DEFAULT_RETRIES, DEFAULT_TIMEOUT, Connection
from rollout_client.episodes import Episodes
from rollout_client.failures import explain_wait
from rollout_client.images import Image
from rollout_client.prompts import Prompt, TokenIds
from rollout_client.retries import DIAGNOSIS_SECONDS, Attempts, ReadyAttempts
from rollout_client.saving import save_weights
from rollout_client.security import Tls
from rollout_client.weights import push, verify
from rollout_client.weights.cancellation import Cancellation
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


class RolloutClient(Episodes):
    """A client of one rollout server. Threads may share it, and their calls share a batch.

    `timeout` is each call's default limit in seconds, retries included; `math.inf` means none.
    A call that changes nothing is tried up to `retries` more times, with growing pauses, while
    the server is unavailable. A full server says when to come back, and is waited for until the
    timeout. Every failure is a `RolloutError`.

    `token` defaults to ROLLOUT_WRITE_TOKEN, or else ROLLOUT_TOKEN. TLS is used if `tls`, a
    `grpcs://` address, or ROLLOUT_TLS_CA or ROLLOUT_TLS_CERT and ROLLOUT_TLS_KEY ask for it.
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

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> tuple[Sample, ...]:
        """Samples `n` completions of one prompt: token ids, text or chat messages."""
        request = calls.generate_message(prompt, options, stream=False)
        return self._generate(timeout, request)

    def generate_many(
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
        return work.run(partial(self._generate, timeout))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generator[Sample, None, None]:
        """Like `generate`, but yields pieces as they are sampled. Closing it stops the samples."""
        request = calls.generate_message(prompt, options, stream=True)
        attempts = Attempts(self._connection, timeout, "sampling")
        method = self._connection.stub.Generate
        return self._read(method, request, sample_from_message, attempts, live=True)

    def score_top_k(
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
        return self._score(timeout, request)

    def score_many(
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
        return work.run(partial(self._score, timeout))

    def push_weights(
        self, source: WeightSource, *, timeout: float | None = None, **options: Unpack[PushOptions]
    ) -> WeightUpdate:
        """Replaces the served weights, all or nothing, and returns once the new ones are served.

        `source` is a module, a state dict, (name, tensor) pairs or a folder of safetensors. It is
        read once, on this thread, and a tensor need only last until the next is pulled. With
        `adapter`, it is a PEFT model or folder, whose LoRA is served under that name.
        """
        return push.push_weights(self._connection, source, timeout=timeout, **options)

    def load_weights(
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
        reply = self._call(self._connection.stub.LoadWeights, request, attempts)
        return update_from_message(reply.update)

    def verify_weights(
        self,
        source: WeightSource,
        *,
        timeout: float | None = None,
        **options: Unpack[VerifyOptions],
    ) -> int:
        """Returns the served version if it is `source`, else raises `WeightMismatchError`."""
        return verify.verify_weights(self._connection, source, timeout=timeout, **options)

    def save_weights(
        self,
        folder: str | os.PathLike[str],
        *,
        adapter: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """Writes the served weights as a checkpoint, all or nothing, and returns their version.

        `folder` must be new or empty. With `adapter`, it gets that LoRA, as PEFT saves one.
        """
        return save_weights(self._connection, folder, adapter, timeout, Cancellation())

    def list_adapters(self, *, timeout: float | None = None) -> tuple[AdapterInfo, ...]:
        """The LoRA adapters that are loaded."""
        return (self.info(timeout=timeout)).adapters

    def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        """Forgets an adapter. Its samples end as aborted."""
        attempts = Attempts(self._connection, timeout, "unloading an adapter", repeatable=False)
        self._call(self._connection.stub.UnloadAdapter, calls.unload_message(name), attempts)

    def pause(
        self, lease_seconds: float = DEFAULT_LEASE_SECONDS, *, timeout: float | None = None
    ) -> None:
        """Stops computing until `resume`, or until the lease runs out. Requests wait meanwhile."""
        attempts = Attempts(self._connection, timeout, "pausing")
        self._call(self._connection.stub.Pause, calls.pause_message(lease_seconds), attempts)

    def resume(self, *, timeout: float | None = None) -> None:
        """Ends a pause, if there is one."""
        attempts = Attempts(self._connection, timeout, "resuming")
        self._call(self._connection.stub.Resume, pb.ResumeRequest(), attempts)

    def abort(self, request_id: str, *, timeout: float | None = None) -> int:
        """Ends the calls with this id, and returns how many samples and scoring calls that was."""
        return self._abort(calls.abort_message(request_id), timeout)

    def abort_all(self, *, timeout: float | None = None) -> int:
        """Like `abort`, for every caller's calls. A sample returns what it has."""
        return self._abort(pb.AbortRequest(all=True), timeout)

    def sleep(self, level: int = SleepLevel.CACHE, *, timeout: float | None = None) -> None:
        """Frees the cache (level 1), or the weights too (2). Requests wait until it wakes."""
        attempts = Attempts(self._connection, timeout, "going to sleep")
        self._call(self._connection.stub.Sleep, calls.sleep_message(level), attempts)

    def wake(self, *, timeout: float | None = None) -> None:
        """Ends a sleep of level 1. Only a whole `push_weights` ends one of level 2."""
        attempts = Attempts(self._connection, timeout, "waking")
        self._call(self._connection.stub.Wake, pb.WakeRequest(), attempts)

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The served model, the server's limits and its load."""
        return self._info(Attempts(self._connection, timeout, "describing itself"))

    def wait_until_ready(self, timeout: float | None = None) -> ServerInfo:
        """Waits until the server is there and has loaded its model."""
        return self._info(ReadyAttempts(self._connection, timeout))

    def close(self) -> None:
        """Cancels the calls that are under way, and disconnects."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    def _generate(
        self, timeout: float | None, request: pb.GenerateRequest, stop: Cancellation | None = None
    ) -> tuple[Sample, ...]:
        attempts = Attempts(self._connection, timeout, "sampling")
        method = self._connection.stub.Generate
        return calls.join_samples(self._read(method, request, sample_from_message, attempts, stop))

    def _score(
        self, timeout: float | None, request: pb.ScoreTopKRequest, stop: Cancellation | None = None
    ) -> Scores:
        attempts = Attempts(self._connection, timeout, "scoring")
        method = self._connection.stub.ScoreTopK
        pieces = self._read(method, request, scores_from_message, attempts, stop)
        return calls.join_scores(list(pieces))

    def _info(self, attempts: Attempts) -> ServerInfo:
        method = self._connection.stub.GetServerInfo
        return info_from_message(self._call(method, pb.GetServerInfoRequest(), attempts))

    def _explain(self, late: DeadlineExceededError, request: object) -> RolloutError:
        if not isinstance(request, calls.Read):
            return late
        attempts = Attempts(self._connection, DIAGNOSIS_SECONDS, "", repeatable=False)
        try:
            info = self._info(attempts)
        except RolloutError:
            return late
        return explain_wait(late, info, request.adapter, request.min_policy_version)

    def _abort(self, request: pb.AbortRequest, timeout: float | None) -> int:
        attempts = Attempts(self._connection, timeout, "aborting", repeatable=False)
        return (self._call(self._connection.stub.Abort, request, attempts)).aborted

    def _call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[_Request, _Reply]",
        request: _Request,
        attempts: Attempts,
    ) -> _Reply:
        while True:
            self._connection.check_open()
            try:
                return method(request, attempts.remaining(), self._connection.metadata)
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(error))

    def _read(
        self,
        method: "grpc.UnaryStreamMultiCallable[_Request, _Reply]",
        request: _Request,
        convert: Callable[[_Reply], _Value],
        attempts: Attempts,
        stop: Cancellation | None = None,
        *,
        live: bool = False,
    ) -> Generator[_Value, None, None]:
        """Unless `live`, replies are held until the call has ended, so any failure can retry."""
        delivered = False
        while True:
            self._connection.check_open()
            call = method(request, attempts.remaining(), self._connection.metadata)
            if stop:
                stop.watch(call)
            held = []
            try:
                for reply in call:
                    if live:
                        delivered = True
                        yield convert(reply)
                    else:
                        held.append(convert(reply))
            except grpc.RpcError as error:
                try:
                    pause = attempts.pause_after(error, delivered=delivered)
                except DeadlineExceededError as late:
                    raise self._explain(late, request) from None
                (stop.check if stop else time.sleep)(pause)
            else:
                yield from held
                return
            finally:
                call.cancel()
