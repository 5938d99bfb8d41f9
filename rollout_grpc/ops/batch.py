"""A step's spans, laid end to end as one flat batch."""

from array import array
from collections.abc import Sequence, Sized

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
        prefixes = [span.prefix.some_slots for span in spans]
        self.order = sorted(range(len(spans)), key=prefixes.__getitem__)
        """For each of `spans`, its place among the spans as they were given."""
        self.spans = spans = [spans[index] for index in self.order]
        """Sequences that share a prefix are neighbours."""
        token_ids, new_slots = [span.token_ids for span in spans], [span.slots for span in spans]
        self.token_ids = np.frombuffer(bytearray().join(token_ids), np.int64)
        slots = np.frombuffer(b"".join(new_slots), np.int32)
        self.rows = len(self.token_ids)
        self.counts = counts = _lengths(token_ids, self.rows)
        """Per span."""
        ends = counts.cumsum()
        self.first_rows = ends - counts
        """Per span."""
        stops = _integers([span.start for span in spans]) + counts
        sequences = _integers([span.row for span in spans])

        self.longest = int(stops.max())
        self.positions = _last_before(stops, counts)
        self.position_ids = self.positions
        """What the model is told. Images can change them, and make them `[dimensions, rows]`."""
        self.table_rows = sequences.repeat(counts)
        """Where each row's sequence is in the slot table."""

        new = _lengths(new_slots, len(slots))
        self.new_entries = sequences.repeat(new), _last_before(stops, new), slots
        """For the slot table: rows, positions, and their slots."""
        writes = _integers([span.writes for span in spans])
        self.writes = np.full(self.rows, NO_SLOT)
        """The slot that each row fills, unless another sequence has filled it."""
        self.writes[_last_before(ends, writes)] = slots[_last_before(new.cumsum(), writes)]

        as_given = _integers(self.order).argsort()
        logits = _integers([span.logits for span in spans])
        self.logit_rows = _last_before(ends[as_given], logits[as_given])
        """The rows that need logits, in the order in which the spans were given."""

    def rows_of(self, wanted: Sequence[bool]) -> torch.Tensor:
        """The rows of some spans. `wanted` is in the order in which the spans were given."""
        return self.tensor(np.flatnonzero(np.array(wanted)[self.order].repeat(self.counts)))

    def tensor(self, values: ArrayLike) -> torch.Tensor:
        return to_device(values, self.device)


def with_future_tokens(tokens: torch.Tensor, future_tokens: torch.Tensor | None) -> torch.Tensor:
    """Puts token `i` of the step before in the place of `~i`, with no wait for the device."""
    if future_tokens is None:
        return tokens
    return torch.where(tokens < 0, future_tokens[(~tokens).clamp(min=0)], tokens)


def _integers(values: list[int]) -> Integers:
    return np.frombuffer(array("q", values), np.int64)


def _lengths(parts: Sequence[Sized], total: int) -> Integers:
    """None of the parts is empty."""
    return np.ones(total, np.int64) if total == len(parts) else _integers([*map(len, parts)])


def _last_before(stops: Integers, counts: Integers) -> Integers:
    """The ranges `stop - count` to `stop`, one after another."""
    ends = counts.cumsum()
    ranges: Integers = np.arange(int(ends[-1])) + (stops - ends).repeat(counts)
    return ranges
