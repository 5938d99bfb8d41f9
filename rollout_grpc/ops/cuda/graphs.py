"""Decode steps as CUDA graphs, which launch a whole forward pass with one call from the host."""

import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from rollout_grpc.model.loading import one_line
from rollout_grpc.model.lora import Lora
from rollout_grpc.ops.batch import NO_SLOT, FlatBatch, with_future_tokens
from rollout_grpc.ops.cuda.attention import Decodes, TritonAttention
from rollout_grpc.ops.cuda.lora import MAX_TOTAL_RANK, NO_ADAPTER, AdapterBank, total_rank
from rollout_grpc.ops.cuda.recurrence import TritonRecurrence
from rollout_grpc.ops.kv_cache import KVCache
from rollout_grpc.scheduling.plan import EMPTY_STATE

_log = logging.getLogger(__name__)

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 513, 32))
# A longer sequence moves the slot table, and the graphs are captured again.
_RESERVED_POSITIONS = 16_384
# A graph's inputs: `Recurrence.describe`, the fields of `Decodes`, and then one row each for the
# token ids, the position ids, the logit rows, the adapters and the slots to write.
_SPANS, _DECODES = slice(4), slice(4, 4 + len(Decodes._fields))
_TARGET_STATES = 3
_TOKENS, _POSITIONS, _LOGIT_ROWS, _ADAPTERS, _WRITES = range(_DECODES.stop, _DECODES.stop + 5)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: torch.Tensor


class DecodeGraphs:
    """A graph for each of a few batch sizes, with adapters and without. Batches are padded to them.

    The first step of a size is tried eagerly, which builds its kernels, and is then captured.
    A graph holds addresses. An update leaves them as they are, and a sleep, which does not, begins
    with a `release`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        attention: TritonAttention,
        recurrence: TritonRecurrence | None,
        sequences: int,
        context: int,
    ) -> None:
        self._model, self._attention, self._recurrence = model, attention, recurrence
        self._modules = dict(model.named_modules())
        self.takes_adapters = False
        """The start-up check has confirmed the bank of adapters."""
        self.largest = min(sequences, _SIZES[-1])
        self._reserved = sequences, min(context, _RESERVED_POSITIONS)
        self.release()

    def release(self) -> None:
        """Frees all that it holds on the device."""
        self._graphs: dict[tuple[int, bool], _Graph] = {}
        self._bank: AdapterBank | None = None
        self._logits = torch.empty(0)
        self._table_shape: tuple[int, ...] = ()
        self.failure = ""
        """Why a capture failed. None is tried again before the next `release`."""

    def run(
        self,
        batch: FlatBatch,
        cache: KVCache,
        loras: Sequence[Lora | None],
        future_tokens: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """The step's logits, unless no graph can take it.

        `loras` are in the order in which the spans were given, or empty if no span has one.
        """
        decodes = batch.rows == len(batch.spans) and batch.position_ids.ndim == 1
        if self.failure or not decodes or batch.rows > self.largest:
            return None
        try:
            ready = self._ready_graph(batch, cache, loras, future_tokens)
        except torch.OutOfMemoryError as error:  # Without its padding the step may still fit.
            self._give_up(error)
            return None
        if not ready:
            return None
        ready.graph.replay()
        return self._logits.index_select(0, ready.inputs[_LOGIT_ROWS, : len(batch.logit_rows)])

    def _ready_graph(
        self,
        batch: FlatBatch,
        cache: KVCache,
        loras: Sequence[Lora | None],
        future_tokens: torch.Tensor | None,
    ) -> _Graph | None:
        """One that has the step's inputs. Until its replay, the step can still run without it."""
        adapters = [lora for lora in dict.fromkeys(loras) if lora]
        if adapters and not (self.takes_adapters and self._load(adapters)):
            return None
        cache.reserve(*self._reserved)
        cache.assign(batch)
        if cache.table.shape != self._table_shape:
            self._graphs.clear()
            self._table_shape = cache.table.shape
        # The largest comes first, so that all the others fit in the memory that it leaves.
        size = next(size for size in _SIZES if size >= batch.rows) if self._graphs else _SIZES[-1]
        size = min(size, self.largest)
        inputs = batch.tensor(self._inputs(batch, loras, size))
        inputs[_TOKENS] = with_future_tokens(inputs[_TOKENS], future_tokens)
        if (size, bool(adapters)) not in self._graphs:
            bank, trial = self._bank if adapters else None, inputs.clone()
            trial[_TARGET_STATES].fill_(EMPTY_STATE)  # Or the step would change them twice.
            logits = self._forward(trial, cache, bank)
            try:
                self._capture(trial, cache, bank, logits)
            except RuntimeError as error:
                self._give_up(error)
                return None
        ready = self._graphs[size, bool(adapters)]
        ready.inputs.copy_(inputs)
        return ready

    def _give_up(self, error: Exception) -> None:
        self.release()
        self.failure = one_line(error)
        _log.warning("Decode steps go on without CUDA graphs: %s", self.failure)

    def _load(self, adapters: Collection[Lora]) -> bool:
        """Returns whether the bank can hold them."""
        if self._bank and all(lora in self._bank.numbers for lora in adapters):
            return True
        if total_rank(adapters) > MAX_TOTAL_RANK:
            return False
        self._bank = self._bank or AdapterBank(self._modules, self._model.device)
        if self._bank.grow_for(adapters):
            self._graphs.clear()
        self._bank.load(adapters)
        return True

    def _inputs(self, batch: FlatBatch, loras: Sequence[Lora | None], size: int) -> np.ndarray:
        inputs = np.zeros((_WRITES + 1, size), np.int64)
        spans, decodes = inputs[_SPANS], dict(zip(Decodes._fields, inputs[_DECODES], strict=True))
        spans[0] = decodes["rows"][:] = np.arange(size)
        spans[1], inputs[_WRITES], decodes["positions"][:] = 1, NO_SLOT, -1
        own = inputs[:, : batch.rows]
        own[_TOKENS], own[_POSITIONS] = batch.token_ids, batch.position_ids
        own[_DECODES], own[_WRITES] = Decodes.describe(batch), batch.writes
        own[_LOGIT_ROWS, : len(batch.logit_rows)] = batch.logit_rows
        if loras and self._bank:
            known = {None: NO_ADAPTER} | dict(self._bank.numbers.items())
            own[_ADAPTERS] = [known[loras[index]] for index in batch.order]
        if self._recurrence:
            own[_SPANS] = self._recurrence.describe(batch)
        return inputs

    def _forward(
        self, inputs: torch.Tensor, cache: KVCache, bank: AdapterBank | None
    ) -> torch.Tensor:
        decodes = Decodes(*inputs[_DECODES])
        self._attention.prepare_decodes(cache, inputs[_WRITES], decodes, cache.table.shape[1])
        if self._recurrence:
            self._recurrence.prepare_spans(inputs[_SPANS])
        with ExitStack() as stack:
            stack.callback(self._attention.finish)
            if bank:
                stack.enter_context(bank.applied(inputs[_ADAPTERS]))
            logits: torch.Tensor = self._model(
                input_ids=inputs[_TOKENS][None],
                position_ids=inputs[_POSITIONS][None],
                use_cache=False,
                step_attention=self._attention,
                **{"step_recurrence": self._recurrence} if self._recurrence else {},
            ).logits
        return logits[0]

    def _capture(
        self, inputs: torch.Tensor, cache: KVCache, bank: AdapterBank | None, like: torch.Tensor
    ) -> None:
        if not self._graphs:
            self._pool, self._logits = torch.cuda.graph_pool_handle(), torch.empty_like(like)
        graph = torch.cuda.CUDAGraph()
        with (
            # A capture that fails would leave this thread on the stream that it used.
            torch.cuda.stream(torch.cuda.current_stream()),
            # Another thread may be staging an update meanwhile.
            torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
        ):
            self._logits[: len(like)] = self._forward(inputs, cache, bank)
        self._graphs[len(like), bank is not None] = _Graph(graph, inputs)
