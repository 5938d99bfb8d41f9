"""The jobs. They use the standard library alone, since a peer may run in another environment."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

Tokens = list[int]
# Ordinary tokens in any model's vocabulary.
TOKEN_RANGE = range(100, 30_000)
SCORE_START, SCORE_K = 192, 20
TRUNCATION: dict[str, Any] = {"top_k": 50, "top_p": 0.9}
_STEP = {"thought": {"type": "string"}, "kind": {"enum": ["guess", "check"]}}
_STEP |= {"value": {"type": "number"}}
# It is too long for any sample to reach its end.
SCHEMA = {
    "type": "array",
    "minItems": 64,
    "items": {
        "type": "object",
        "properties": _STEP,
        "required": list(_STEP),
        "additionalProperties": False,
    },
}


@dataclass
class Job:
    """Conversations that advance together: each turn adds given tokens, then samples."""

    turns: list[list[Tokens]] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    """Per conversation, the tokens to sample in each turn."""
    truncated: bool = False
    to_score: list[Tokens] = field(default_factory=list)
    first_seed: int | None = None
    """Set for a job that repeats samples of an earlier one. It must not find their prefixes."""

    @property
    def units(self) -> int:
        """Completion tokens, or scored positions."""
        scored = sum(len(sequence) - SCORE_START for sequence in self.to_score)
        return scored + len(self.turns) * sum(self.lengths)


@dataclass
class Completion:
    prompt: Tokens
    token_ids: Tokens
    logprobs: list[float]
    masks: list[Tokens] = field(default_factory=list)
    adapter: int | None = None
    """The seed of the random adapter that it was sampled through."""
    cached_tokens: int = field(default=0, compare=False)
    under_schema: bool = False


class Engine(Protocol):
    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        """One completion per prompt, at temperature 1, with end-of-sequence ignored."""

    def score(self, sequences: list[Tokens]) -> list[Completion]:
        """Finds the top `SCORE_K` from `SCORE_START` on. Returns the given tokens' logprobs."""


def play(job: Job, engine: Engine) -> tuple[float, list[Completion]]:
    """The seconds that the whole job takes, and the completions of turn after turn."""
    began = time.perf_counter()
    completions = engine.score(job.to_score) if job.to_score else []
    contexts: list[Tokens] = [[] for _ in job.lengths]
    for given in job.turns:
        turn = engine.sample([a + b for a, b in zip(contexts, given, strict=True)], job)
        contexts = [completion.prompt + completion.token_ids for completion in turn]
        completions += turn
    seconds = time.perf_counter() - began
    done = sum(len(completion.logprobs) for completion in completions)
    if done != job.units:
        raise RuntimeError(f"The engine returned {done} logprobs, and the job has {job.units}.")
    return seconds, completions


def _tokens(rng: random.Random, count: int) -> Tokens:
    return rng.choices(TOKEN_RANGE, k=count)


def _group(rng: random.Random, copies: int = 1, truncated: bool = False) -> Job:
    prompts = []
    for _ in range(copies):
        common = _tokens(rng, 128)
        for _ in range(4):
            prompts += [common + _tokens(rng, 64)] * 8
    return Job([prompts], [16 + i * 37 % 81 for i in range(32)] * copies, truncated)


def _reason(rng: random.Random) -> Job:
    common = _tokens(rng, 32)
    prompts = [common + _tokens(rng, 64)] * 8 + [common + _tokens(rng, 64)] * 8
    return Job([prompts], [64 + 704 // (1 + i * 7 % 16) for i in range(16)])


WORKLOADS: dict[str, Callable[[random.Random], Job]] = {
    "group-x10": lambda rng: _group(rng, copies=10),
    "group-truncated": lambda rng: _group(rng, truncated=True),
    "group": _group,
    "reason": _reason,
    "long": lambda rng: Job([[_tokens(rng, 1024)] * 16 + [_tokens(rng, 1024)] * 16], [48] * 32),
    "turns": lambda rng: Job([[_tokens(rng, 48) for _ in range(16)] for _ in range(4)], [24] * 16),
    "single": lambda rng: Job([[_tokens(rng, 192)]], [64]),
    "score": lambda rng: Job(to_score=[_tokens(rng, 256) for _ in range(16)]),
    "group-large": _group,
}


def warm_up(rng: random.Random, largest: int) -> Job:
    """Meets every batch size up to `largest`, so that no engine compiles one while it is timed."""
    return Job([[_tokens(rng, 8) for _ in range(largest)]], list(range(1, largest + 1)))


def cache_filler(rng: random.Random, tokens: int) -> Job:
    prompts = [_tokens(rng, 128) for _ in range(tokens // 128)]
    return Job([prompts], [1] * len(prompts))
