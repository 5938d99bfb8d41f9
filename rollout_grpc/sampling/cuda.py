"""The sampler for a GPU. A step is one upload and two kernels, and nothing in it waits.

Masks, biases, count penalties and raw logprobs add torch's own operators, where they are asked for.
"""

import math
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray

from rollout_grpc.model.devices import to_device, to_host
from rollout_grpc.sampling import kernels
from rollout_grpc.sampling.edits import LogitEdits, Seen
from rollout_grpc.sampling.logits import BLOCK, TopRows, bounded, rows_by_count
from rollout_grpc.sampling.sampler import Mask, Processing, SampledTokens, SampleSettings
from rollout_grpc.sampling.truncation import shortlist_width

_PARAMS = attrgetter("params.temperature", "params.min_p", "params.top_k", "params.top_p")


class SeenTokens:
    """For the `capacity` samples that were last penalised, a bit on the device for each token."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.bits = torch.empty(0, 0, dtype=torch.int32)
        self._known: OrderedDict[weakref.ref[Seen], tuple[int, int]] = OrderedDict()
        """Each one's row of `bits`, and how many of its tokens that has. Least recent first."""

    def fit(self, logits: torch.Tensor) -> None:
        words = math.ceil(logits.shape[1] / 32)
        if self.bits.shape[1] != words:
            self.bits = logits.new_empty(self._capacity, words, dtype=torch.int32)
            self.forget()

    def forget(self) -> None:
        self._known.clear()

    def place(self, penalty: Seen) -> tuple[int, NDArray[np.int32] | None]:
        """Its row, and the bits to write there, unless the row lacks its last token at most."""
        key, bits = weakref.ref(penalty), None
        row, count = self._known.pop(key, (len(self._known), None))
        if row == self._capacity:
            _, (row, _) = self._known.popitem(last=False)
        if count is None or count + 1 < len(penalty.seen):
            flags = np.zeros(32 * self.bits.shape[1], bool)
            flags[np.array(penalty.seen)] = True
            bits = np.packbits(flags, bitorder="little").view(np.int32)
        self._known[key] = row, len(penalty.seen)
        return row, bits


class CudaSampler:
    """For steps of up to `max_rows` rows."""

    def __init__(self, max_rows: int) -> None:
        self._seen = SeenTokens(max_rows)

    def __call__(
        self,
        logits: torch.Tensor,
        settings: Sequence[SampleSettings],
        uniforms: NDArray[np.float32],
    ) -> "CudaSampling":
        self._seen.fit(logits)
        try:
            return CudaSampling(logits.float().contiguous(), settings, uniforms, self._seen)
        except Exception:
            self._seen.forget()  # The device may not have been told what was noted here.
            raise


class CudaSampling:
    """One step's sampling. Making it queues the work on the device, and overwrites `logits`."""

    def __init__(
        self,
        logits: torch.Tensor,
        settings: Sequence[SampleSettings],
        uniforms: NDArray[np.float32],
        seen: SeenTokens,
    ) -> None:
        rows, vocab_size = logits.shape
        self._processing = Processing(logits, settings)
        edits = self._processing.edits
        # The kernel penalises repetition last, and only by the tokens that were really sampled.
        in_kernel = {
            row: edits.penalties.pop(row)
            for row in list(edits.penalties)
            if not (settings[row].drafted or row in edits.count_penalties)
        }
        edits.apply(logits)
        table = _table(settings, uniforms, edits, vocab_size)
        new_rows, new_bits = _place_penalties(table, in_kernel, seen)
        truncated, self._masked = _place_keys(table, settings, vocab_size)
        self._top_counts = [each.top_logprobs for each in settings]
        groups = rows_by_count(self._top_counts, vocab_size)

        parts = [table.view(np.int32), new_rows, new_bits, *groups.values()]
        flat = [np.asarray(part, np.int32).ravel() for part in parts]
        uploaded = to_device(np.concatenate(flat), logits.device).split([len(f) for f in flat])
        on_device = uploaded[0].view(torch.float32).view(table.shape)
        if new_rows:
            seen.bits[uploaded[1]] = uploaded[2].view(len(new_rows), -1)

        blocks = math.ceil(vocab_size / BLOCK)
        padded = max(2, 1 << (blocks - 1).bit_length())
        sizes = {"VOCAB": vocab_size, "BLOCKS": padded, "num_warps": kernels.WARPS}
        summaries = logits.new_empty(rows, 2, padded)
        keys = logits.new_empty(max(1, truncated), vocab_size, dtype=torch.int64)
        results = logits.new_empty(rows, kernels.RESULTS.value)
        self.token_ids = logits.new_empty(rows, dtype=torch.int64)
        """On the device, for the next step to read."""
        grid = rows, math.ceil(blocks / kernels.BLOCKS_PER_PROGRAM.value)
        kernels.summarise[grid](logits, on_device, seen.bits, summaries, **sizes)
        kernels.sample[rows,](logits, on_device, summaries, keys, self.token_ids, results, **sizes)

        self._processing.follow(self.token_ids)
        self._on_host = to_host(self.token_ids), to_host(results)
        self._tops = [
            TopRows(names, *_most_likely(logits, on_device, results, where, count))
            for (count, names), where in zip(groups.items(), uploaded[3:], strict=True)
        ]
        if self._masked:
            width = max(shortlist_width(settings[row].params, vocab_size) for row in self._masked)
            self._keys = keys[: len(self._masked)]
            self._first_keys = to_host(self._keys[:, :width])

    def read(self) -> SampledTokens:
        """Once the device is done."""
        token_ids, results = (part.numpy() for part in self._on_host)
        tops = {row: top for part in self._tops for row, top in part.read(self._top_counts)}
        masks = self._read_masks(results[:, kernels.SURVIVORS.value]) if self._masked else {}
        logprobs = results[:, kernels.LOGPROB.value].tolist()
        return self._processing.results(token_ids.tolist(), logprobs, tops, masks)

    def _read_masks(self, survivors: NDArray[np.float32]) -> dict[int, Mask]:
        """Only a mask that is longer than its shortlist costs a second wait."""
        sizes = (survivors[self._masked].astype(int) % self._keys.shape[1]).tolist()
        keys = self._first_keys.numpy()
        if max(sizes) > keys.shape[1]:
            keys = self._keys[:, : max(sizes)].cpu().numpy()
        return {
            row: np.sort(own[:size]).astype(np.int32)  # A key's low half is its token.
            for row, own, size in zip(self._masked, keys, sizes, strict=True)
        }


def _table(
    settings: Sequence[SampleSettings],
    uniforms: NDArray[np.float32],
    edits: LogitEdits,
    vocab_size: int,
) -> NDArray[np.float32]:
    temperature, min_p, top_k, top_p = np.array(list(map(_PARAMS, settings)), float).T
    greedy = temperature == 0
    table = np.full((len(settings), kernels.COLUMNS.value), -1, np.float32)
    table[:, kernels.TEMPERATURE.value] = bounded(temperature + greedy)
    table[:, kernels.GREEDY.value] = greedy
    table[:, kernels.BLOCK_UNIFORM.value] = uniforms[:, 0] * ~greedy
    table[:, kernels.TOKEN_UNIFORM.value] = uniforms[:, 1] * ~greedy
    table[:, kernels.MAX_GAP.value] = np.finfo(np.float32).max
    table[min_p > 0, kernels.MAX_GAP.value] = np.abs(np.log(min_p[min_p > 0]))
    table[:, kernels.TOP_K.value] = np.where((top_k > 0) & (top_k < vocab_size), top_k, 0)
    table[:, kernels.TOP_P.value] = top_p
    table[list(edits.forced), kernels.FORCED.value] = list(edits.forced.values())
    return table


def _place_penalties(
    table: NDArray[np.float32], penalties: dict[int, Seen], seen: SeenTokens
) -> tuple[list[int], list[NDArray[np.int32]]]:
    """Gives the rows of `seen` that have to be written whole, and their bits."""
    new_rows, new_bits, values = [], [], []
    for penalty in penalties.values():
        row, bits = seen.place(penalty)
        values.append((penalty.factor, row, penalty.seen[-1]))
        if bits is not None:
            new_rows.append(row)
            new_bits.append(bits)
    if values:
        columns = [kernels.PENALTY.value, kernels.SEEN_ROW.value, kernels.NEWLY_SEEN.value]
        table[np.ix_(list(penalties), columns)] = values
    return new_rows, new_bits


def _place_keys(
    table: NDArray[np.float32], settings: Sequence[SampleSettings], vocab_size: int
) -> tuple[int, list[int]]:
    """Gives how many rows are truncated, and those that want masks, whose keys come first."""
    masked: list[int] = []
    others: list[int] = []
    for row in np.flatnonzero(table[:, kernels.FORCED.value] < 0).tolist():
        each = settings[row]
        if each.truncates and shortlist_width(each.params, vocab_size):
            (masked if each.return_mask else others).append(row)
    table[:, kernels.WANTS_MASK.value] = 0
    table[masked, kernels.WANTS_MASK.value] = 1
    table[masked + others, kernels.KEYS_ROW.value] = np.arange(len(masked) + len(others))
    return len(masked) + len(others), masked


def _most_likely(
    logits: torch.Tensor,
    table: torch.Tensor,
    results: torch.Tensor,
    rows: torch.Tensor,
    count: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and logprobs, rounded as the kernel rounds a sampled token's."""
    if len(rows) < len(logits):
        logits, table, results = (t.index_select(0, rows) for t in (logits, table, results))
    best, token_ids = logits.topk(count)
    peak, temperature = results[:, kernels.PEAK.value], table[:, kernels.TEMPERATURE.value]
    scores = (best - peak[:, None]) / temperature[:, None]
    scores.masked_fill_(-scores > results[:, kernels.LAST_GAP.value, None], -math.inf)
    return token_ids, scores - results[:, kernels.LOG_TOTAL.value, None]
