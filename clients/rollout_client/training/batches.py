"""Samples a synchronous trainer's batch, with all of its prompts in flight at once."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout_client import GenerateOptions, Sample
from rollout_client.options import plain_options
from rollout_client.training.sampler import Sampler
from rollout_grpc.core.errors import PreconditionError

_MAX_RESAMPLES = 64
_LOWEST_BIAS = -100
# These look at the completion so far, which a second call would take for part of the prompt.
_STATEFUL = (
    "bad_words",
    "choices",
    "frequency_penalty",
    "json_schema",
    "min_tokens",
    "presence_penalty",
    "regex",
)


@dataclass
class Group:
    prompt: list[int]
    images: list[Any]
    size: int = 1


@dataclass
class Completion:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)


def grouped(prompts: list[list[int]], images: Sequence[Any] | None, size: int) -> list[Group]:
    """Neighbours are compared, because an environment may give each rollout its own prompt."""
    groups: list[Group] = []
    for prompt, pictures in zip(prompts, images or [None] * len(prompts), strict=True):
        group = Group(list(prompt), list(pictures or ()))
        last = groups[-1] if groups else None
        if last and last.size < size and (last.prompt, last.images) == (group.prompt, group.images):
            last.size += 1
        else:
            groups.append(group)
    return groups


@dataclass(frozen=True)
class Batch:
    """No completion holds a `banned` token: a stray image token breaks a training step."""

    groups: list[Group]
    options: GenerateOptions
    banned: tuple[int, ...]

    async def sample(self, sampler: Sampler) -> list[Completion]:
        async with sampler:
            groups = await _all([self._sample_group(sampler, group) for group in self.groups])
        return [completion for group in groups for completion in group]

    async def _sample_group(self, sampler: Sampler, group: Group) -> list[Completion]:
        options = self.options | self._ban() | {"images": group.images, "seed": sampler.next_seed()}
        samples = await sampler.sample(group.prompt, **options | {"n": group.size})
        return await _all([self._finish(sampler, group.prompt, s, options) for s in samples])

    def _ban(self) -> GenerateOptions:
        """A stop leaves the other tokens' logprobs as they are, which a bias does not."""
        given = plain_options(self.options)
        if self.banned and any(given.get(option) for option in _STATEFUL):
            biases = dict(given.get("logit_bias", ())) | dict.fromkeys(self.banned, _LOWEST_BIAS)
            return {"logit_bias": biases}
        return {"stop_token_ids": (*given.get("stop_token_ids", ()), *self.banned)}

    async def _finish(
        self, sampler: Sampler, prompt: list[int], sample: Sample, options: GenerateOptions
    ) -> Completion:
        """Resamples a banned token. The logprobs stay the model's own, as the trainer's are."""
        done, resamples = Completion(), 0
        # The sampler's next seed would depend on the order in which the groups are answered.
        seeds = random.Random(f"{options['seed']}/{sample.index}")
        while True:
            stray = sample.token_ids[-1] in self.banned
            kept = len(sample.token_ids) - stray
            done.token_ids += sample.token_ids[:kept]
            done.logprobs += sample.logprobs[:kept]
            done.candidates += (await sampler.candidates(sample))[:kept]
            if not stray:
                return done
            resamples = 1 if kept else resamples + 1
            if resamples > _MAX_RESAMPLES:
                raise PreconditionError(
                    f"The policy drew its image token, {sample.token_ids[-1]}, {resamples} times "
                    "in a row, and a completion cannot hold that token. The policy has collapsed."
                )
            limit = options["max_tokens"]
            rest = options | {"max_tokens": limit and limit - len(done.token_ids)}
            rest["seed"] = seeds.getrandbits(64)
            (sample,) = await sampler.sample(prompt + done.token_ids, **rest)


async def _all(calls: list[Any]) -> list[Any]:
    """Like `gather`, but the first failure ends the others."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
