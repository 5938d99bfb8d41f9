"""A step's spans, laid end to end as one flat batch."""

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

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.device = device
        self.order = sorted(range(len(spans)), key=[span.prefix for span in spans].__getitem__)
        """For each of `spans`, its place among the spans as they were given."""
        self.spans = spans = [spans[index] for index in self.order]
        """Sequences that share a prefix are neighbours."""
        self.counts = counts = np.array([len(span.token_ids) for span in spans])
        """Per span."""
        ends = counts.cumsum()
        self.first_rows = ends - counts
        """Per span."""
        stops = np.array([span.start for span in spans]) + counts
        sequences = np.array([span.row for span in spans])

        self.rows, self.longest = int(ends[-1]), int(stops.max())
        self.token_ids = np.frombuffer(bytearray().join([s.token_ids for s in spans]), np.int64)
        self.positions = _last_before(stops, counts)
        self.table_rows = sequences.repeat(counts)
        """Where each row's sequence is in the slot table."""

        slots = np.frombuffer(b"".join([span.slots for span in spans]), np.int32)
        new = np.array([len(span.slots) for span in spans])
        self.new_entries = sequences.repeat(new), _last_before(stops, new), slots
        """For the slot table: rows, positions, and their slots."""
        writes = np.array([span.writes for span in spans])
        self.writes = np.full(self.rows, NO_SLOT)
        """The slot that each row fills, unless another sequence has filled it."""
        self.writes[_last_before(ends, writes)] = slots[_last_before(new.cumsum(), writes)]

        as_given = np.argsort(self.order)
        logits = np.array([span.logits for span in spans])
        self.logit_rows = _last_before(ends[as_given], logits[as_given])
        """The rows that need logits, in the order in which the spans were given."""

    def rows_of(self, wanted: Sequence[bool]) -> torch.Tensor:
        """The rows of some spans. `wanted` is in the order in which the spans were given."""
        return self.tensor(np.flatnonzero(np.array(wanted)[self.order].repeat(self.counts)))

    def tensor(self, values: ArrayLike) -> torch.Tensor:
        return to_device(values, self.device)


def _last_before(stops: Integers, counts: Integers) -> Integers:
    """The ranges `stop - count` to `stop`, one after another."""
    ends = counts.cumsum()
    ranges: Integers = np.arange(int(ends[-1])) + (stops - ends).repeat(counts)
    return ranges
