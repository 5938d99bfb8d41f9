"""Samples a token for each row of logits, with its logprob under the distribution it came from."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.model.devices import to_device, to_host
from rollout_grpc.sampling.edits import LogitEdits
from rollout_grpc.sampling.logits import (
    Top,
    TopRows,
    masked_weights,
    most_likely,
    select_rows,
    temper,
)
from rollout_grpc.sampling.processors import LogitsProcessor
from rollout_grpc.sampling.randomness import choose
from rollout_grpc.sampling.raw import RawDistribution
from rollout_grpc.sampling.truncation import shortlist_width, truncate

Mask = NDArray[np.int32]
"""The tokens that the masks and truncation left. Empty for the whole vocabulary."""
NO_MASK = np.empty(0, np.int32)
_MASKED = -1
"""In place of a shortlist's width, for rows that are masked and not truncated."""


@dataclass(slots=True)
class SampleSettings:
    """How one sample's tokens are chosen, and what is reported with them."""

    params: SamplingParams
    processors: Sequence[LogitsProcessor] = ()
    top_logprobs: int = 0
    return_mask: bool = False
    return_raw: bool = False
    return_entropy: bool = False
    drafted: Sequence[int] = ()
    """The draft's tokens that come before this row, and that the processors have not been told."""
    truncates: bool = field(init=False)

    def __post_init__(self) -> None:
        self.truncates = bool(shortlist_width(self.params, sys.maxsize))


class SampledTokens(NamedTuple):
    """By row. A row whose logits were not finite has a logprob of NaN."""

    token_ids: list[int]
    logprobs: list[float]
    tops: dict[int, Top]
    masks: dict[int, Mask]
    raw: dict[int, list[float]]
    """The logprob and the entropy under the model's own distribution."""
    dead_ends: dict[int, str]
    """Why the masks left no token. These rows have a logprob of NaN too."""


class QueuedSampling(Protocol):
    token_ids: torch.Tensor
    """On the device, for the next step to read."""

    def read(self) -> SampledTokens:
        """Once the device is done."""


Sampler = Callable[[torch.Tensor, Sequence[SampleSettings], NDArray[np.float32]], QueuedSampling]
"""Takes logits, which it may overwrite, and each row's settings and two uniforms."""


class Processing:
    """What every sampler does around its own work: asks the processors, and keeps raw logits."""

    def __init__(self, logits: torch.Tensor, settings: Sequence[SampleSettings]) -> None:
        """It leaves `logits` as they are. The sampler applies `edits`."""
        self._settings = settings
        self.edits = edits = LogitEdits(logits.shape[1])
        for row in [row for row, each in enumerate(settings) if each.processors]:
            for processor in settings[row].processors:
                processor.edit(edits, row, settings[row].drafted)
        edits.combine_masks()
        self._raw: RawDistribution | None = None
        if rows := [r for r, each in enumerate(settings) if each.return_raw or each.return_entropy]:
            temperatures = [settings[row].params.temperature for row in rows]
            self._raw = RawDistribution(logits, rows, temperatures)

    def follow(self, token_ids: torch.Tensor) -> None:
        if self._raw:
            self._raw.measure(token_ids, entropy=any(s.return_entropy for s in self._settings))

    def results(
        self,
        token_ids: list[int],
        logprobs: list[float],
        tops: dict[int, Top],
        masks: dict[int, Mask],
    ) -> SampledTokens:
        """`masks` are those of the rows that were truncated."""
        for row in self.edits.allowed:
            if self._settings[row].return_mask and row not in masks:
                masks[row] = self.edits.allowed_ids(row)
        raw = self._raw.read() if self._raw else {}
        return SampledTokens(token_ids, logprobs, tops, masks, raw, self.edits.dead_ends)


class Sampling:
    """One step's sampling. Making it queues the work on the device, and overwrites `logits`.

    With `shortlists`, truncation looks at a row's best tokens first, and waits for the device to
    learn whether it needs more. Without, it sorts the whole vocabulary, and nothing here waits.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        settings: Sequence[SampleSettings],
        uniforms: NDArray[np.float32],
        *,
        shortlists: bool = True,
    ) -> None:
        self._settings, self._device = settings, logits.device
        self._tops: list[TopRows] = []
        self._masks: list[tuple[list[int], torch.Tensor, torch.Tensor]] = []
        scores = logits.float()
        self._vocab_size = vocab_size = scores.shape[1]
        self._processing = Processing(scores, settings)
        edits = self._processing.edits
        edits.apply(scores)
        temperatures = np.array([each.params.temperature for each in settings], float)
        self._greedy = temperatures == 0
        temper(scores, temperatures + self._greedy)
        self._top_counts = [each.top_logprobs for each in settings]
        rows_by_width = self._group_by_width(edits, shortlists)
        self._uniforms = to_device(uniforms, self._device)

        self.token_ids = scores.new_empty(len(scores), dtype=torch.int64)
        """On the device, for the next step to read."""
        logprobs = scores.new_empty(len(scores))
        while rows_by_width:
            width = min(rows_by_width)
            rows = sorted(rows_by_width.pop(width))
            part = select_rows(scores, rows)
            if width <= 0:
                weights = masked_weights(part) if width == _MASKED else part.exp()
                tokens, values = self._sample_whole(part, weights, rows, edits.forced)
            else:
                tokens, values, cut_short = self._sample_truncated(part, rows, width)
                if cut_short:
                    rows_by_width[min(vocab_size, 8 * width)] += cut_short
            if len(rows) == len(scores):
                self.token_ids, logprobs = tokens.view(-1), values.view(-1)
            else:
                where = to_device(rows, self._device)
                self.token_ids[where], logprobs[where] = tokens[:, 0], values[:, 0]
        self._processing.follow(self.token_ids)
        self._on_host = to_host(self.token_ids), to_host(logprobs)

    def read(self) -> SampledTokens:
        """Once the device is done. Masks, whose sizes are known only now, cost a second wait."""
        tops = {row: top for part in self._tops for row, top in part.read(self._top_counts)}
        masks: dict[int, Mask] = {}
        for rows, shortlists, survivors in self._masks:
            sizes = [size if size < self._vocab_size else 0 for size in survivors.tolist()]
            kept = shortlists[:, : max(sizes)].int().cpu().numpy()
            masks |= {row: kept[index, : sizes[index]].copy() for index, row in enumerate(rows)}
        token_ids, logprobs = self._on_host
        return self._processing.results(token_ids.tolist(), logprobs.tolist(), tops, masks)

    def _group_by_width(self, edits: LogitEdits, shortlists: bool) -> dict[int, list[int]]:
        """A row's width follows from its own parameters, so no neighbour can change its token."""
        rows_by_width: dict[int, list[int]] = defaultdict(list)
        if not (edits.allowed or any(map(attrgetter("truncates"), self._settings))):
            rows_by_width[0] = list(range(len(self._settings)))
            return rows_by_width
        for row, each in enumerate(self._settings):
            width = 0 if row in edits.forced else shortlist_width(each.params, self._vocab_size)
            if width and not shortlists:
                width = self._vocab_size
            rows_by_width[_MASKED if not width and row in edits.allowed else width].append(row)
        return rows_by_width

    def _pick(
        self, scores: torch.Tensor, weights: torch.Tensor, rows: list[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Per row, as columns: the index picked, and the log of the sum of the exponentials."""
        picks, totals = choose(weights, select_rows(self._uniforms, rows))
        if self._greedy.any():
            greedy = to_device(self._greedy[rows], self._device)
            picks = torch.where(greedy, scores.argmax(-1), picks)
        return picks[:, None], totals.log()[:, None]

    def _sample_whole(
        self, scores: torch.Tensor, weights: torch.Tensor, rows: list[int], forced: dict[int, int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        picks, normaliser = self._pick(scores, weights, rows)
        if forced:
            given = to_device([[forced.get(row, -1)] for row in rows], self._device)
            picks = torch.where(given < 0, picks, given)
        if any(self._top_counts):
            counts = [self._top_counts[row] for row in rows]
            self._tops += most_likely(scores, normaliser, counts, rows)
        return picks, scores.gather(1, picks) - normaliser

    def _sample_truncated(
        self, scores: torch.Tensor, rows: list[int], width: int
    ) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
        """Also gives the rows that need a longer shortlist, whose results here mean nothing."""
        settings = [self._settings[row] for row in rows]
        best, shortlists = truncate(scores, [each.params for each in settings], width)
        picks, normaliser = self._pick(best, best.exp(), rows)
        logprobs = best - normaliser
        if count := max(each.top_logprobs for each in settings):
            self._tops.append(TopRows(rows, shortlists[:, :count], logprobs[:, :count]))
        if masked := [index for index, each in enumerate(settings) if each.return_mask]:
            survivors = (select_rows(logprobs, masked) > -math.inf).sum(-1)
            names = [rows[index] for index in masked]
            self._masks.append((names, select_rows(shortlists, masked), to_host(survivors)))
        full = (logprobs[:, -1] > -math.inf).tolist() if width < self._vocab_size else []
        return shortlists.gather(1, picks), logprobs.gather(1, picks), list(compress(rows, full))
