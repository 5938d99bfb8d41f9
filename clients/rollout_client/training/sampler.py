"""Sampling and scoring that outlast a server's restart."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar, Unpack

from rollout_client import (
    AsyncRolloutClient,
    FinishReason,
    GenerateOptions,
    Sample,
    Scores,
    ServerInfo,
)
from rollout_client.training.retry import Retry
from rollout_client.training.server import Target
from rollout_grpc.core.errors import ConflictError, PreconditionError, RolloutError

T = TypeVar("T")

_INFO_SECONDS = 2
_POLL_SECONDS = 0.5


def run_watched(work: Coroutine[Any, Any, T], watch: Callable[[], None]) -> T:
    """Calls `watch` meanwhile, on this thread, where weights can be gathered."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    try:
        with ThreadPoolExecutor(1, "rollouts") as thread:
            running = thread.submit(loop.run_until_complete, task)
            try:
                while not wait([running], _POLL_SECONDS).done:
                    watch()
            finally:
                loop.call_soon_threadsafe(task.cancel)
        return running.result()
    finally:
        loop.close()


class RetryingClient:
    """Retries through an absence for the target's timeout, which is also each call's by default."""

    def __init__(self, target: Target, call_seconds: float | None = None) -> None:
        self._target = target
        timeout = call_seconds or target.timeout
        self._client = AsyncRolloutClient(
            target.address, timeout=timeout, token=target.token, tls=target.tls
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def score(
        self, tokens: Sequence[int], start: int, k: int, temperature: float, version: int = 0
    ) -> Scores:
        return await self._with_retries(
            lambda: self._client.score_top_k(
                tokens,
                k=k,
                start=start,
                temperature=temperature,
                adapter=self._target.adapter,
                min_policy_version=version,
            )
        )

    async def served(self, version: int = 0) -> tuple[ServerInfo, int]:
        """The server's state and the policy's version, once that is at least `version`."""
        # Should it restart between the two calls, its next instance id will not be this one.
        info = await self._with_retries(self._client.info)
        return info, (await self.score([0, 0], 1, 0, 1.0, max(version, 1))).policy_version

    async def _with_retries(self, call: Callable[[], Awaitable[T]]) -> T:
        retry = Retry(self._target.timeout)
        while True:
            try:
                return await call()
            except RolloutError as error:
                await asyncio.sleep(retry.pause_after(error))


class Sampler(RetryingClient):
    """Samples from the policy at `version()`, or at the one that the trainer sends meanwhile."""

    def __init__(
        self,
        target: Target,
        version: Callable[[], int],
        seed: int | str,
        call_seconds: float | None = None,
    ) -> None:
        super().__init__(target, call_seconds)
        self._version = version
        # The version keeps a resumed run from repeating the draws that the first began with.
        self._seeds = random.Random(f"{seed}/{version()}")
        self._vocabulary = range(0)

    def next_seed(self) -> int:
        return self._seeds.getrandbits(64)

    async def sample(
        self, prompt: Sequence[int], **options: Unpack[GenerateOptions]
    ) -> tuple[Sample, ...]:
        options["adapter"] = self._target.adapter or None
        if options.get("seed") is None:
            options["seed"] = self.next_seed()

        async def call() -> tuple[Sample, ...]:
            options["min_policy_version"] = self._version()
            samples = await self._client.generate(prompt, **options)
            if any(sample.finish_reason is FinishReason.ABORT for sample in samples):
                raise ConflictError(
                    f"A sample was aborted on the server at {self._target.address}."
                )
            return samples

        samples = await self._with_retries(call)
        newest = max(max(sample.policy_versions, default=0) for sample in samples)
        if 0 < self._version() < newest:
            raise PreconditionError(
                f"The server at {self._target.address} sampled with version {newest}, but this "
                f"trainer is at {self._version()}, so something else sends it weights. "
                "Give each run a server of its own."
            )
        return samples

    async def candidates(self, sample: Sample) -> list[list[int]]:
        """TRL has no way to say "the whole vocabulary" for one token among truncated ones."""
        if not (self._vocabulary or all(sample.sampling_masks)):
            self._vocabulary = range((await self._with_retries(self._client.info)).vocab_size)
        return [list(mask or self._vocabulary) for mask in sample.sampling_masks]

    async def load(self) -> dict[str, float]:
        try:
            info = await self._client.info(timeout=_INFO_SECONDS)
        except RolloutError:
            return {}  # A lost server is for the sampling calls to report.
        return {
            "server/running_sequences": info.running_sequences,
            "server/waiting_sequences": info.waiting_sequences,
            "server/kv_cache_usage_frac": info.kv_cache_tokens_used / max(info.kv_cache_tokens, 1),
        }


def truncates(options: GenerateOptions) -> bool:
    return (options["top_k"] or 0) > 0 or options["top_p"] != 1 or bool(options["min_p"])
