"""Which sequences share one of the model's own caches."""

import copy
import enum
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rollout_grpc.runners.hf_cache import caches

MAX_PADDING = 2
"""A padded cache is at most so many times the size of its sequences."""


class Batching(enum.Enum):
    """From the fastest to the one that asks least of a model."""

    PADDED = "sequences of any length share a batch"
    EQUAL = "sequences of equal length share a batch"
    ALONE = "one sequence at a time"
    UNCACHED = "each token reads its whole sequence again"


@dataclass(eq=False)
class CacheBatch:
    """One cache. It lives as long as any of its members."""

    cache: Any
    rows: int
    width: int
    members: "weakref.WeakSet[CacheRow]" = field(default_factory=weakref.WeakSet)


@dataclass(eq=False)
class CacheRow:
    """One sequence's row in a batch. Sequences with one prompt start out in the same row."""

    batch: CacheBatch
    row: int
    length: int
    long: bool
    """It was computed with the rotary frequencies of a long sequence."""
    shift: int
    """What its images add to the positions of later tokens."""
    epoch: int
    """The runner's, when the first token was computed."""

    def __post_init__(self) -> None:
        self.batch.members.add(self)

    def move(self, batch: CacheBatch, row: int) -> None:
        self.batch.members.discard(self)
        self.batch, self.row = batch, row
        batch.members.add(self)


def partition(cache_rows: Sequence[CacheRow], batching: Batching) -> Iterator[list[CacheRow]]:
    """Divides the rows into those that can take their next token together."""
    group: list[CacheRow] = []
    tokens = 0
    for cache_row in sorted(cache_rows, key=lambda cache_row: -cache_row.length):
        if group:
            width = group[0].length
            if batching is Batching.PADDED:
                fits = width * (len(group) + 1) <= MAX_PADDING * (tokens + cache_row.length)
            else:
                fits = batching is Batching.EQUAL and cache_row.length == width
            if not fits:
                yield group
                group, tokens = [], 0
        group.append(cache_row)
        tokens += cache_row.length
    if group:
        yield group


def gather(cache_rows: Sequence[CacheRow], batching: Batching, device: torch.device) -> CacheBatch:
    """Gives the rows a batch of their own, with one row each. It may be the one they have."""
    first = cache_rows[0].batch
    width = max(cache_row.length for cache_row in cache_rows)
    rows = {cache_row.row for cache_row in cache_rows if cache_row.batch is first}
    if len(rows) == len(cache_rows) == first.rows == len(first.members) and first.width == width:
        return first
    by_batch: dict[CacheBatch, list[CacheRow]] = defaultdict(list)
    for cache_row in cache_rows:
        by_batch[cache_row.batch].append(cache_row)
    if batching is Batching.ALONE:
        cache = copy.deepcopy(first.cache)
    else:
        cache = caches.join(
            [batch.cache for batch in by_batch],
            [torch.tensor([s.row for s in part], device=device) for part in by_batch.values()],
            width if batching is Batching.PADDED else None,
        )
    batch = CacheBatch(cache, len(cache_rows), width)
    for row, cache_row in enumerate(cache_row for part in by_batch.values() for cache_row in part):
        cache_row.move(batch, row)
    return batch


def compact(batch: CacheBatch, batching: Batching, device: torch.device) -> None:
    """Keeps the few sequences that sat out a step from holding the cache of all who moved on."""
    if len(cache_rows := list(batch.members)) < batch.rows:
        for group in partition(cache_rows, batching):
            gather(group, batching, device)
