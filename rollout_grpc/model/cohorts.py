"""Which sequences share one of the model's own caches."""

import copy
import enum
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rollout_grpc.model import native_cache

MAX_PADDING = 2
"""A padded cache is at most so many times the size of its sequences."""


class Batching(enum.Enum):
    """From the fastest to the one that asks least of a model."""

    PADDED = "sequences of any length share a batch"
    EQUAL = "sequences of equal length share a batch"
    ALONE = "one sequence at a time"
    UNCACHED = "each token reads its whole sequence again"


@dataclass(eq=False)
class Cohort:
    """One cache. It lives as long as any of its seats."""

    cache: Any
    rows: int
    width: int
    seats: "weakref.WeakSet[Seat]" = field(default_factory=weakref.WeakSet)


@dataclass(eq=False)
class Seat:
    """One sequence's row in a cohort. Sequences with one prompt start out in the same row."""

    cohort: Cohort
    row: int
    length: int
    long: bool
    """It was computed with the rotary frequencies of a long sequence."""
    shift: int = 0
    """What its images add to the positions of later tokens."""

    def __post_init__(self) -> None:
        self.cohort.seats.add(self)

    def move(self, cohort: Cohort, row: int) -> None:
        self.cohort.seats.discard(self)
        self.cohort, self.row = cohort, row
        cohort.seats.add(self)


def companies(seats: Sequence[Seat], batching: Batching) -> Iterator[list[Seat]]:
    """Divides the seats into those that can take their next token together."""
    company: list[Seat] = []
    tokens = 0
    for seat in sorted(seats, key=lambda seat: -seat.length):
        if company:
            width = company[0].length
            if batching is Batching.PADDED:
                fits = width * (len(company) + 1) <= MAX_PADDING * (tokens + seat.length)
            else:
                fits = batching is Batching.EQUAL and seat.length == width
            if not fits:
                yield company
                company, tokens = [], 0
        company.append(seat)
        tokens += seat.length
    if company:
        yield company


def assemble(seats: Sequence[Seat], batching: Batching, device: torch.device) -> Cohort:
    """Gives the seats a cohort of their own, with one row each. It may be the one they have."""
    first = seats[0].cohort
    width = max(seat.length for seat in seats)
    rows = {seat.row for seat in seats if seat.cohort is first}
    if len(rows) == len(seats) == first.rows == len(first.seats) and first.width == width:
        return first
    by_cohort: dict[Cohort, list[Seat]] = defaultdict(list)
    for seat in seats:
        by_cohort[seat.cohort].append(seat)
    if batching is Batching.ALONE:
        cache = copy.deepcopy(first.cache)
    else:
        cache = native_cache.join(
            [cohort.cache for cohort in by_cohort],
            [torch.tensor([s.row for s in part], device=device) for part in by_cohort.values()],
            width if batching is Batching.PADDED else None,
        )
    cohort = Cohort(cache, len(seats), width)
    for row, seat in enumerate(seat for part in by_cohort.values() for seat in part):
        seat.move(cohort, row)
    return cohort


def compact(cohort: Cohort, batching: Batching, device: torch.device) -> None:
    """Keeps the few sequences that sat out a step from holding the cache of all who moved on."""
    if len(seats := list(cohort.seats)) < cohort.rows:
        for company in companies(seats, batching):
            assemble(company, batching, device)
