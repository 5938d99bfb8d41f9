"""What the scheduler hands to a runner for one step. It carries only what is new."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Prefix(NamedTuple):
    """The start of a sequence that other sequences may share. Equal prefixes have equal slots."""

    some_slots: bytes = b""
    """A few of its slots, the last included. Sorted by these, sharers become neighbours."""
    length: int = 0


NO_PREFIX = Prefix()
EMPTY_STATE = 0
"""The recurrent state before a sequence's first token. It is never written."""


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. A span of one token holds until the next plan."""

    row: int
    """The sequence's row in the slot table, which is its own for as long as it runs."""
    start: int
    """The position of the first token."""
    token_ids: array[int]
    """64 bits each. `~i` stands for token `i` of the step that has not been collected yet."""
    slots: array[int]
    """32 bits each: the row's new entries, up to the span's end. Each token has one, and so has
    each earlier position that the sequence has just found in the prefix cache."""
    writes: int
    """How many of the last tokens fill their slots. Another sequence has filled the others'."""
    logits: int
    """How many of the last tokens need logits."""
    prefix: Prefix = NO_PREFIX
    states: tuple[int, int] = (EMPTY_STATE, EMPTY_STATE)
    """For a recurrent model: the state that it starts from, and the one that it ends in."""
    drafted: int = 0
    """How many of the last tokens are guesses. They follow one token that is known."""

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)

    def without_drafts(self) -> list[Span]:
        """The same work, with a span for each drafted token."""
        if not self.drafted:
            return [self]
        return [
            Span(
                self.row,
                self.start + i,
                self.token_ids[i : i + 1],
                self.slots[i : i + 1],
                1,
                1,
                self.prefix,
            )
            for i in range(1 + self.drafted)
        ]

    @classmethod
    def of(
        cls, token_ids: Iterable[int], slots: Iterable[int], *, row: int = 0, start: int = 0
    ) -> Span:
        """For a check that has no scheduler. Every token fills its slot, and needs logits."""
        tokens = array("q", token_ids)
        states = row + 1 if start else EMPTY_STATE, row + 1
        return cls(row, start, tokens, array("i", slots), len(tokens), len(tokens), states=states)
