"""The task: add two digits, and say so briefly."""

import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rollout_client import FinishReason, RolloutClient, Sample

MAX_TOKENS = 16
Row = dict[str, Any]


def split() -> tuple[list[Row], list[Row]]:
    """The training rows and the held-out rows. `b + a` goes wherever `a + b` does."""
    rng = random.Random(0)
    held_out = set(rng.sample(list(itertools.combinations(range(1, 10), 2)), 8))
    pairs = list(itertools.product(range(1, 10), repeat=2))
    rng.shuffle(pairs)
    return (
        [_row(a, b) for a, b in pairs if (min(a, b), max(a, b)) not in held_out],
        [_row(a, b) for a, b in pairs if (min(a, b), max(a, b)) in held_out],
    )


def _row(a: int, b: int) -> Row:
    system = {"role": "system", "content": "Be brief."}
    return {"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b}


@dataclass(frozen=True)
class Reply:
    question: str
    total: int
    text: str
    tokens: int
    ended: bool

    @classmethod
    def of(cls, row: Row, sample: Sample) -> "Reply":
        question, ended = row["prompt"][-1]["content"], sample.finish_reason == FinishReason.STOP
        return cls(question, row["total"], sample.text, len(sample.token_ids), ended)

    @property
    def right(self) -> bool:
        return re.findall(r"\d+", self.text)[-1:] == [str(self.total)]

    @property
    def reward(self) -> float:
        """1 if the last number is right, and up to 1 more for ending soon."""
        return self.right + self.ended * (1 - self.tokens / (2 * MAX_TOKENS))


@dataclass(frozen=True)
class SumReward:
    """A reward function for TRL. It is a class, so that it can be pickled with its token."""

    end_token_id: int

    def __call__(
        self, completions: list[Any], completion_ids: list[list[int]], total: list[int], **_: Any
    ) -> list[float]:
        return [
            Reply("", right, turns[-1]["content"], len(ids), ids[-1] == self.end_token_id).reward
            for turns, ids, right in zip(completions, completion_ids, total, strict=True)
        ]


@dataclass(frozen=True)
class Evaluation:
    groups: list[list[Reply]]

    def mean(self, measure: str) -> float:
        return fmean(getattr(reply, measure) for group in self.groups for reply in group)


def evaluate(client: RolloutClient, rows: list[Row], samples: int = 8) -> Evaluation:
    """Samples as training does, and with the same seeds each time."""

    def ask(seed: int, row: Row) -> list[Reply]:
        group = client.generate(row["prompt"], n=samples, max_tokens=MAX_TOKENS, seed=seed)
        return [Reply.of(row, sample) for sample in group]

    with ThreadPoolExecutor(len(rows)) as pool:
        return Evaluation(list(pool.map(ask, itertools.count(), rows)))
