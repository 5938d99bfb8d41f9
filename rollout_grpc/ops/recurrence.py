"""Short convolutions and linear attention on a flat batch, over a pool of recurrent states."""

from typing import NamedTuple

import numpy as np
import torch

from rollout_grpc.ops.batch import FlatBatch, Integers
from rollout_grpc.scheduling.plan import EMPTY_STATE


class ScanInputs(NamedTuple):
    """Float32, with one row per token. Each key head serves a run of value heads.

    A head's state, of `[key size, value size]`, decays at each token and gains the product of its
    key and value. Its query then reads it. That is Mamba-2. With `beta` it is the gated delta rule:
    the value is first reduced by what the state holds for the key, and then scaled by `beta`.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    decay: torch.Tensor
    beta: torch.Tensor | None = None


class Recurrence:
    """From torch's public operators. The model makes its calls in the same order in every step."""

    summary = ""
    """For the operator: the kernels that a subclass uses."""

    def __init__(self) -> None:
        self._states = 0
        self._pools: list[torch.Tensor] = []
        """For each call, `[states, ...]`."""

    @property
    def bytes_per_state(self) -> int:
        return sum(pool[0].nbytes for pool in self._pools)

    @property
    def calls(self) -> int:
        return len(self._pools)

    def allocate(self, states: int) -> None:
        """Makes room for so many besides the empty one. On a CPU they cost memory once written."""
        # The old ones go first, since there may be no room for both.
        self._states, self._pools = 0, [pool[:1].clone() for pool in self._pools]
        self._pools = [self._new_pool(states, pool.shape[1:], pool) for pool in self._pools]
        self._states = states

    def describe(self, batch: FlatBatch) -> Integers:
        """`[4, spans]`: each one's first row, its rows, and the states that it goes from and to."""
        states = np.array([span.states for span in batch.spans], np.int64).T
        if (highest := states.max()) > self._states:  # A kernel would reach beyond the pool.
            raise IndexError(f"A span names state {highest}, but there are {self._states}.")
        return np.stack([batch.first_rows, batch.counts, *states])

    def prepare(self, batch: FlatBatch) -> None:
        self._batch, self._call = batch, 0
        *_, self._sources, self._targets = self.describe(batch)
        self._windows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def convolve(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Causal, and by channel. `x` is `[rows, channels]`, and `weight` `[channels, taps]`."""
        channels, taps = weight.shape
        return self._convolve(self._next_pool((taps - 1, channels), x), x, weight, bias)

    def scan(self, inputs: ScanInputs) -> torch.Tensor:
        """Gives `[rows, value heads, value size]`."""
        heads, size = inputs.value.shape[1:]
        return self._scan(self._next_pool((heads, inputs.key.shape[2], size), inputs.value), inputs)

    def _convolve(
        self, pool: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        taps, batch = weight.shape[1], self._batch
        inputs = torch.cat([pool[batch.tensor(self._sources)].flatten(0, 1), x])
        if taps not in self._windows:
            self._windows[taps] = self._window_rows(taps)
        windows, last = self._windows[taps]
        weights = weight.T.float().contiguous()
        out = x * weights[-1] if bias is None else torch.addcmul(bias.float(), x, weights[-1])
        for rows, factors in zip(windows, weights, strict=False):
            out.addcmul_(inputs.index_select(0, rows), factors)
        pool[batch.tensor(self._targets)] = inputs[last]
        return out.to(x.dtype)

    def _scan(self, pool: torch.Tensor, inputs: ScanInputs) -> torch.Tensor:
        batch, out = self._batch, torch.empty_like(inputs.value)
        group = inputs.value.shape[1] // inputs.key.shape[1]
        query, key = (part.repeat_interleave(group, 1)[:, :, None] for part in inputs[:2])
        states = pool[batch.tensor(self._sources)]
        for offset in range(int(batch.counts.max())):
            going = np.flatnonzero(batch.counts > offset)
            spans, rows = batch.tensor(np.stack([going, batch.first_rows[going] + offset]))
            state = states[spans] * inputs.decay[rows, :, None, None]
            value = inputs.value[rows, :, None]
            if inputs.beta is not None:
                value = (value - key[rows] @ state) * inputs.beta[rows, :, None, None]
            states[spans] = state.addcmul_(key[rows].mT, value)
            out[rows] = (query[rows] @ state)[:, :, 0]
        pool[batch.tensor(self._targets)] = states
        return out

    def _next_pool(self, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        """The first step shows which pools the model needs."""
        call, self._call = self._call, self._call + 1
        if call == len(self._pools):
            self._pools.append(self._new_pool(self._states, shape, like))
        return self._pools[call]

    @staticmethod
    def _new_pool(states: int, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        pool = like.new_empty((1 + states, *shape))
        pool[EMPTY_STATE].zero_()
        return pool

    def _window_rows(self, taps: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Among the spans' earlier inputs and then the batch's: what each token sees before itself,
        and what each span's next token will."""
        batch, earlier = self._batch, taps - 1
        spans, back = np.arange(len(batch.spans)), np.arange(-earlier, 0)[:, None]

        def rows(span: np.ndarray, offset: np.ndarray) -> torch.Tensor:
            own = len(spans) * earlier + batch.first_rows[span] + offset
            return batch.tensor(np.where(offset < 0, (span + 1) * earlier + offset, own))

        of_row = spans.repeat(batch.counts)
        offsets = np.arange(batch.rows) - batch.first_rows[of_row]
        return rows(of_row, offsets + back), rows(spans, batch.counts + back).T
