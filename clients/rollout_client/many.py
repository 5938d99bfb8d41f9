"""Many calls at once: in order, a bounded number at a time, and stopped by the first failure."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rollout_client import calls
from rollout_client.calls import GenerateOptions
from rollout_client.images import Image
from rollout_client.prompts import Prompt, TokenIds
from rollout_client.weights.cancellation import Cancellation
from rollout_grpc.core.checks import check_count
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.v1 import rollout_pb2 as pb

Request = TypeVar("Request")
Result = TypeVar("Result")

# Twice a server's default batch, so that a sample that ends has a successor waiting.
_SAMPLES_IN_FLIGHT = 512
_SCORING_CALLS_IN_FLIGHT = 64
# The blocking client takes a thread for each.
MAX_CONCURRENCY = 4096


@dataclass(frozen=True)
class Many(Generic[Request]):
    """Requests that have all passed the client's checks, before the first is sent."""

    requests: Sequence[Request]
    argument: str
    """The one that they were made from, for errors and the progress bar."""
    concurrency: int
    progress_bar: bool | None

    def __post_init__(self) -> None:
        check_count("max_concurrency", self.concurrency, low=1)
        if self.concurrency > MAX_CONCURRENCY:
            raise InvalidRequestError(
                f"max_concurrency is {self.concurrency:,}, but may be {MAX_CONCURRENCY:,}."
            )

    def run(self, call: Callable[[Request, Cancellation], Result]) -> list[Result]:
        cancellation = Cancellation()

        def one(index: int) -> Result:
            with _naming(self.argument, index):
                return call(self.requests[index], cancellation)

        with self._bar() as bar, ThreadPoolExecutor(self.concurrency) as pool:
            try:
                futures = [pool.submit(one, index) for index in range(len(self.requests))]
                for future in as_completed(futures):
                    future.result()
                    bar.update()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                cancellation.cancel()
        return [future.result() for future in futures]

    async def run_async(self, call: Callable[[Request], Awaitable[Result]]) -> list[Result]:
        results: dict[int, Result] = {}
        waiting = iter(enumerate(self.requests))

        async def work() -> None:
            for index, request in waiting:
                with _naming(self.argument, index):
                    results[index] = await call(request)
                bar.update()

        with self._bar() as bar:
            count = min(self.concurrency, len(self.requests))
            workers = [asyncio.create_task(work()) for _ in range(count)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
        return [results[index] for index in range(len(self.requests))]

    def _bar(self) -> Any:
        from tqdm.auto import tqdm  # In a notebook it imports the widgets, or warns without them.

        disable = None if self.progress_bar is None else not self.progress_bar
        return tqdm(total=len(self.requests), desc=self.argument, leave=False, disable=disable)


def generating(
    prompts: Iterable[Prompt],
    options: GenerateOptions,
    per_prompt: Iterable[GenerateOptions] | None,
    max_concurrency: int | None,
    progress_bar: bool | None,
) -> Many[pb.GenerateRequest]:
    prompts = _listed("prompts", prompts)
    own = [{}] * len(prompts) if per_prompt is None else _listed("per_prompt", per_prompt, prompts)
    shared = options.copy()
    if shared.get("return_prompt_token_ids") is None:
        shared["return_prompt_token_ids"] = True  # `to_batch` needs them.
    if (seed := shared.get("seed")) is not None:
        check_count("seed", seed, bits=64)
    requests = []
    for index, prompt in enumerate(prompts):
        # With one seed, equal prompts would get equal samples, and others correlated ones.
        if seed is not None:
            shared["seed"] = (int(seed) + index) % 2**64
        with _naming("prompts", index):
            if not isinstance(own[index], Mapping):
                raise InvalidRequestError(
                    f"per_prompt must hold dicts of options, not {own[index]!r:.60}."
                )
            requests.append(calls.generate_message(prompt, shared | own[index], stream=False))
    if max_concurrency is None:
        group = max([1, *(request.n for request in requests)])
        max_concurrency = max(2, _SAMPLES_IN_FLIGHT // group)
    return Many(requests, "prompts", max_concurrency, progress_bar)


def scoring(
    sequences: Iterable[TokenIds],
    start: int | Iterable[int],
    images: Iterable[Sequence[Image] | None] | None,
    max_concurrency: int | None,
    progress_bar: bool | None,
    **options: Any,
) -> Many[pb.ScoreTopKRequest]:
    rows = _listed("sequences", sequences)
    starts = _listed("start", start, rows) if isinstance(start, Iterable) else [start] * len(rows)
    shown = [None] * len(rows) if images is None else _listed("images", images, rows)
    requests = []
    for index, row in enumerate(rows):
        with _naming("sequences", index):
            own: dict[str, Any] = {"start": starts[index], "images": shown[index]}
            requests.append(calls.score_message(row, **own, **options))
    if max_concurrency is None:
        max_concurrency = _SCORING_CALLS_IN_FLIGHT
    return Many(requests, "sequences", max_concurrency, progress_bar)


def _listed(name: str, values: object, beside: Sequence[object] | None = None) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidRequestError(
            f"{name} must be a list with an entry for each call, not {type(values).__name__}."
        )
    listed = list(values)
    if beside is not None and len(listed) != len(beside):
        raise InvalidRequestError(
            f"{name} has {len(listed):,} entries, but there are {len(beside):,} calls."
        )
    return listed


@contextlib.contextmanager
def _naming(argument: str, index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was the call for {argument}[{index}].")
        raise
