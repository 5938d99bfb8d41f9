"""What a trainer's callbacks and rollout functions sample through."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from rollout_client import (
    Episode,
    EpisodeOptions,
    EpisodeRecord,
    GenerateOptions,
    RolloutClient,
    Sample,
    Scores,
)
from rollout_client.images import Image
from rollout_client.prompts import Prompt, TokenIds
from rollout_client.training.retry import Retry
from rollout_grpc.core.errors import InvalidRequestError, OverloadedError, UnavailableError

if TYPE_CHECKING:
    from rollout_client.training.link import ServerLink

T = TypeVar("T")


class Policy:
    """Samples and scores with the trainer's current weights, and its adapter if it has one.

    It works on every rank, during `train`. The arguments are those of `RolloutClient`.
    """

    def __init__(self, link: "ServerLink") -> None:
        self._link = link

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> tuple[Sample, ...]:
        """Samples `n` completions of one prompt: token ids, text or chat messages."""
        _refuse_another_policy(options)
        self._link.policy_calls += 1
        return self._call(
            lambda client, ours: client.generate(prompt, timeout=timeout, **options | ours)
        )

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
        """`generate` for each prompt, in order. After a restart, all are sampled again."""
        prompts, per_prompt = _repeatable(prompts), _repeatable(per_prompt)
        for given in (options, *(per_prompt or ())):
            if isinstance(given, Mapping):
                _refuse_another_policy(given)
        self._link.policy_calls += 1
        return self._call(
            lambda client, ours: client.generate_many(
                prompts,
                per_prompt=per_prompt,
                max_concurrency=max_concurrency,
                progress_bar=progress_bar,
                timeout=timeout,
                **options | ours,
            )
        )

    def score_top_k(
        self,
        token_ids: TokenIds,
        *,
        k: int = 0,
        start: int = 1,
        temperature: float = 1.0,
        images: Sequence[Image] | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Scores:
        """Scores each token from `start` on, and lists the `k` most likely ones in its place."""
        return self._call(
            lambda client, ours: client.score_top_k(
                token_ids,
                k=k,
                start=start,
                temperature=temperature,
                images=images,
                request_id=request_id,
                timeout=timeout,
                **ours,
            )
        )

    def score_many(
        self,
        sequences: Iterable[TokenIds],
        *,
        k: int = 0,
        start: int | Iterable[int] = 1,
        temperature: float = 1.0,
        images: Iterable[Sequence[Image] | None] | None = None,
        request_id: str | None = None,
        max_concurrency: int | None = None,
        progress_bar: bool | None = None,
        timeout: float | None = None,
    ) -> list[Scores]:
        """`score_top_k` for each sequence, in order."""
        sequences, start, images = _repeatable(sequences), _repeatable(start), _repeatable(images)
        return self._call(
            lambda client, ours: client.score_many(
                sequences,
                k=k,
                start=start,
                temperature=temperature,
                images=images,
                request_id=request_id,
                max_concurrency=max_concurrency,
                progress_bar=progress_bar,
                timeout=timeout,
                **ours,
            )
        )

    def open_episode(
        self, *, timeout: float | None = None, **options: Unpack[EpisodeOptions]
    ) -> Episode:
        """Returns a base URL and a key for an agent. Its calls follow each later sync too."""
        _refuse_another_policy(options)
        self._link.policy_calls += 1
        return self._call(
            lambda client, ours: client.open_episode(timeout=timeout, **options | ours)
        )

    def close_episode(self, id: str, *, timeout: float | None = None) -> EpisodeRecord:
        """Returns the episode's rows, and needs no sync. A restart of the server loses them."""
        self._link.policy_calls += 1
        try:
            return self._link.sampling_client().close_episode(id, timeout=timeout)
        except UnavailableError:
            return self._call(lambda client, _: client.close_episode(id, timeout=timeout))

    def _call(self, call: Callable[[RolloutClient, Any], T]) -> T:
        link = self._link
        client, retry = link.sampling_client(), Retry(link.timeout)
        while True:
            link.catch_up(required=True)
            try:
                return call(client, {"adapter": link.adapter, "min_policy_version": link.version})
            except (UnavailableError, OverloadedError) as error:
                time.sleep(retry.pause_after(error))


def _repeatable(values: Any) -> Any:
    """A second attempt would find an iterator empty."""
    return list(values) if isinstance(values, Iterator) else values


def _refuse_another_policy(options: Mapping[str, object]) -> None:
    for option in ("adapter", "min_policy_version"):
        if options.get(option) is not None:
            raise InvalidRequestError(
                f"trainer.policy sets {option} itself. Leave it out, or use trainer.rollout_client."
            )


class TrainerClient(RolloutClient):
    """A client whose calls first bring the server to the trainer's weights."""

    link: "ServerLink"

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> tuple[Sample, ...]:
        self._before_sampling(options.get("adapter"))
        return super().generate(prompt, timeout=timeout, **options)

    def generate_many(self, *args: Any, **options: Any) -> list[tuple[Sample, ...]]:
        self._before_sampling(options.get("adapter"))
        return super().generate_many(*args, **options)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generator[Sample, None, None]:
        self._before_sampling(options.get("adapter"))
        return super().stream(prompt, timeout=timeout, **options)

    def open_episode(
        self, *, timeout: float | None = None, **options: Unpack[EpisodeOptions]
    ) -> Episode:
        self._before_sampling(options.get("adapter"))
        return super().open_episode(timeout=timeout, **options)

    def score_top_k(self, *args: Any, **options: Any) -> Scores:
        self.link.catch_up(required=False)
        return super().score_top_k(*args, **options)

    def score_many(self, *args: Any, **options: Any) -> list[Scores]:
        self.link.catch_up(required=False)
        return super().score_many(*args, **options)

    def save_weights(self, *args: Any, **options: Any) -> int:
        self.link.catch_up(required=False)
        return super().save_weights(*args, **options)

    def verify_weights(self, *args: Any, **options: Any) -> int:
        self.link.catch_up(required=False)
        return super().verify_weights(*args, **options)

    def _before_sampling(self, adapter: str | None) -> None:
        link = self.link
        link.catch_up(required=False)
        if adapter == link.adapter:
            link.policy_calls += 1
        elif adapter is None and link.adapter:
            link.warn_once(
                "base",
                "trainer.rollout_client is sampling from the untrained base model, because the "
                "call names no adapter. Use trainer.policy for the LoRA that is being trained, or "
                "pass adapter='' if the base is what you want.",
            )
