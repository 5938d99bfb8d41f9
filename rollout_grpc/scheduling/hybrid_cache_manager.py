"""The cache of a model that has recurrent state besides its keys and values."""

from collections.abc import Hashable

from rollout_grpc.scheduling.cache_manager import CacheManager, S
from rollout_grpc.scheduling.plan import Span
from rollout_grpc.scheduling.prefix_cache import Node
from rollout_grpc.scheduling.sequence import NO_ROW, Sequence
from rollout_grpc.scheduling.state_pool import StatePool

MIN_SNAPSHOT_TOKENS = 16
"""A snapshot costs a step and a state, so none is made to spare fewer tokens than this."""


class HybridCacheManager(CacheManager):
    """A prefill can skip cached tokens only up to a snapshot of the state.

    There is one before a prompt's last token, one at a sample's end, and one where a prompt parts
    from a cached one. Cached tokens after the snapshot are computed again, but stored only once.
    """

    can_rewind = False

    def __init__(self, capacity: int, sequences: int, snapshots: int) -> None:
        super().__init__(capacity)
        self.states, self._pool = sequences + snapshots, StatePool(snapshots)

    def begin_step(self) -> None:
        self._pool.begin_step()

    def leaders(self, prefills: list[S]) -> dict[S, S]:
        """One that is far behind the end of what is cached waits for whoever is ahead of it."""
        leaders: dict[S, S] = {}
        first: dict[Hashable, S] = {}
        behind = dict.fromkeys(filter(self._is_behind, prefills))
        for sequence in (s for s in prefills if s not in behind):
            leaders[sequence] = first.setdefault(self._continuation(sequence), sequence)
        for sequence in behind:
            last_slot = sequence.slots[self._wanted_snapshot(sequence) - 1]
            ahead = first.get(self._continuation(sequence))
            leaders[sequence] = ahead or first.setdefault(last_slot, sequence)
        return {sequence: leaders[sequence] for sequence in prefills}

    def chunk(self, sequence: Sequence, *, follows: bool) -> range:
        self.reuse(sequence)
        if not self.shares(sequence):
            return range(sequence.computed, sequence.prefill_end)
        start, _ = self._best_start(sequence)
        if self._is_behind(sequence):
            return range(start, start if follows else self._wanted_snapshot(sequence))
        keeps = self._is_worth_a_snapshot(sequence, sequence.logits_from)
        return range(start, sequence.logits_from if keeps else sequence.prefill_end)

    def take_states(self, sequence: Sequence, span: Span) -> None:
        source, pool = sequence.state, self._pool
        pool.done_with(source)
        if span.start > sequence.computed:
            # Another state may take its place from now on, but is written only in a later step.
            _, source = self._best_start(sequence)
            pool.touch(source)
            self._skip_to(sequence, span.start)
            sequence.last_snapshot = span.start
        sequence.state = pool.of_row[sequence.row]
        span.states = source, sequence.state
        parts = span.stop == sequence.shared and not span.writes
        ends = span.stop == sequence.logits_from
        if sequence.node and self.shares(sequence) and (parts or ends) and not span.logits:
            node = self._prefixes.ancestor(sequence.node, sequence.shared - span.stop)
            pool.keep(sequence.row, node, planned=True)
            sequence.last_snapshot = span.stop

    def release(self, sequence: Sequence) -> None:
        self._pool.done_with(sequence.state)
        super().release(sequence)

    def _reusable(self, sequence: Sequence) -> int:
        """A step in flight has taken the state past the last token, so that one is cached too."""
        return min(sequence.computed, len(sequence.token_ids))

    def _on_release(self, sequence: Sequence, node: Node) -> None:
        decoded = sequence.prefill_end <= sequence.computed == self._reusable(sequence)
        if decoded and sequence.row != NO_ROW and self.shares(sequence):
            self._pool.keep(sequence.row, node, planned=False)

    def _skip_cached(self, sequence: Sequence) -> None:
        """It skips only as its span is planned, since until then the snapshot may be evicted."""

    def _best_start(self, sequence: Sequence) -> tuple[int, int]:
        """The furthest position that it has a state for, and that state."""
        node, position = sequence.node, sequence.shared
        while node and position > sequence.computed:
            if position <= sequence.logits_from and (state := self._pool.ready_state(node)):
                return position, state
            position -= len(node.keys)
            node = node.parent
        return sequence.computed, sequence.state

    def _wanted_snapshot(self, sequence: Sequence) -> int:
        return min(sequence.shared, sequence.logits_from)

    def _is_behind(self, sequence: Sequence) -> bool:
        wanted = self._wanted_snapshot(sequence)
        return self.shares(sequence) and self._is_worth_a_snapshot(sequence, wanted)

    def _is_worth_a_snapshot(self, sequence: Sequence, position: int) -> bool:
        start, _ = self._best_start(sequence)
        last = start if start > sequence.computed else sequence.last_snapshot
        return start < position and position - last >= MIN_SNAPSHOT_TOKENS
