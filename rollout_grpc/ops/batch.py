"""A step's spans, laid end to end as one flat batch."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike

from rollout_grpc.model.devices import to_device
from rollout_grpc.scheduling.plan import Span


class FlatBatch:
    """Host arrays with one entry per row, which is one token of one span."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.device = device
        # Sorting by slots makes neighbours of the sequences that share a prefix.
        order = sorted(range(len(spans)), key=lambda index: spans[index].slots)
        self.order = order
        """For each of `spans`, its place among the spans as they were given."""
        self.spans = [spans[index] for index in order]
        counts = np.array([len(span.token_ids) for span in self.spans])
        lengths = np.array([len(span.slots) for span in self.spans])
        ends = counts.cumsum()

        self.rows = int(ends[-1])
        self.first_rows = ends - counts
        """Per span."""
        self.token_ids = np.fromiter(chain(*(span.token_ids for span in self.spans)), np.int64)
        self.writes = np.fromiter(chain(*(span.writes for span in self.spans)), np.int64)
        self.positions = np.arange(self.rows) + (lengths - ends).repeat(counts)
        self.slots = np.concatenate([np.frombuffer(span.slots, np.int32) for span in self.spans])
        """The slots of all the spans' sequences, one sequence after another."""
        self.slot_offsets = (lengths.cumsum() - lengths).repeat(counts)
        """Where each row's sequence starts in `slots`."""
        ends_as_given = ends[np.argsort(order)].tolist()
        wanted = (range(end - s.logits, end) for s, end in zip(spans, ends_as_given, strict=True))
        self.logit_rows = np.fromiter(chain(*wanted), np.int64)
        """The rows that need logits, in the order in which the spans were given."""

    def rows_of(self, wanted: Sequence[bool]) -> torch.Tensor:
        """The rows of some spans. `wanted` is in the order in which the spans were given."""
        counts = [len(span.token_ids) for span in self.spans]
        return self.tensor(np.flatnonzero(np.array(wanted)[self.order].repeat(counts)))

    def tensor(self, values: ArrayLike) -> torch.Tensor:
        return to_device(values, self.device)
