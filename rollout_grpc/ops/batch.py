"""A step's spans, laid end to end as one flat batch."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from rollout_grpc.model.devices import to_device
from rollout_grpc.scheduling.plan import Span

NO_SLOT = -1
Integers = NDArray[np.int64]


class FlatBatch:
    """Host arrays, most with one entry per row, which is one token of one span."""

    counts: Integers
    """Per span."""
    first_rows: Integers
    """Per span."""
    positions: Integers
    table_rows: Integers
    """Where each row's sequence is in the slot table."""
    new_entries: tuple[Integers, Integers, Integers]
    """For the slot table: rows, positions, and their slots."""
    writes: Integers
    """The slot that each row fills, unless another sequence has filled it."""
    logit_rows: Integers
    """The rows that need logits, in the order in which the spans were given."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.device = device
        prefixes = [span.prefix.some_slots for span in spans]
        self.order = sorted(range(len(spans)), key=prefixes.__getitem__)
        """For each of `spans`, its place among the spans as they were given."""
        self.spans = spans = [spans[index] for index in self.order]
        """Sequences that share a prefix are neighbours."""
        self.token_ids = np.frombuffer(bytearray().join([s.token_ids for s in spans]), np.int64)
        self.rows = len(self.token_ids)
        slots = np.frombuffer(b"".join([s.slots for s in spans]), np.int32).astype(np.int64)
        starts, sequences = _integers([s.start for s in spans]), _integers([s.row for s in spans])
        if self.rows == len(slots) == len([s for s in spans if s.writes and s.logits]):
            self._lay_out_decodes(starts, sequences, slots)
        else:
            self._lay_out(starts, sequences, slots)
        self.longest = int(self.positions.max()) + 1
        self.position_ids = self.positions
        """What the model is told. Images can change them, and make them `[dimensions, rows]`."""

    def rows_of(self, wanted: Sequence[bool]) -> torch.Tensor:
        """The rows of some spans. `wanted` is in the order in which the spans were given."""
        return self.tensor(np.flatnonzero(np.array(wanted)[self.order].repeat(self.counts)))

    def tensor(self, values: ArrayLike) -> torch.Tensor:
        return to_device(values, self.device)

    def _lay_out(self, starts: Integers, sequences: Integers, slots: Integers) -> None:
        spans = self.spans
        self.counts = counts = _integers([len(span.token_ids) for span in spans])
        ends, stops = counts.cumsum(), starts + counts
        self.first_rows = ends - counts
        self.positions, self.table_rows = _last_before(stops, counts), sequences.repeat(counts)

        new = _integers([len(span.slots) for span in spans])
        self.new_entries = sequences.repeat(new), _last_before(stops, new), slots
        writes = _integers([span.writes for span in spans])
        self.writes = np.full(self.rows, NO_SLOT)
        self.writes[_last_before(ends, writes)] = slots[_last_before(new.cumsum(), writes)]

        as_given = _integers(self.order).argsort()
        logits = _integers([span.logits for span in spans])
        self.logit_rows = _last_before(ends[as_given], logits[as_given])

    def _lay_out_decodes(self, starts: Integers, sequences: Integers, slots: Integers) -> None:
        """What `_lay_out` gives if each span has one token, one new slot and one row of logits."""
        self.counts, self.first_rows = np.ones(self.rows, np.int64), np.arange(self.rows)
        self.positions, self.table_rows, self.writes = starts, sequences, slots
        self.new_entries = sequences, starts, slots
        self.logit_rows = _integers(self.order).argsort()


def with_future_tokens(tokens: torch.Tensor, future_tokens: torch.Tensor | None) -> torch.Tensor:
    """Puts token `i` of the step before in the place of `~i`, with no wait for the device."""
    if future_tokens is None:
        return tokens
    return torch.where(tokens < 0, future_tokens[(~tokens).clamp(min=0)], tokens)


def _integers(values: list[int]) -> Integers:
    return np.frombuffer(array("q", values), np.int64)


def _last_before(stops: Integers, counts: Integers) -> Integers:
    """The ranges `stop - count` to `stop`, one after another."""
    ends = counts.cumsum()
    ranges: Integers = np.arange(int(ends[-1])) + (stops - ends).repeat(counts)
    return ranges
