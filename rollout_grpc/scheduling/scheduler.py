"""First come, first served, with chunked prefill, shared prefixes and preemption."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from rollout_grpc.scheduling.plan import NO_SLOT, Span
from rollout_grpc.scheduling.sequence import Sequence
from rollout_grpc.scheduling.slots import SlotPool

S = TypeVar("S", bound=Sequence)


@dataclass(slots=True)
class _Budget:
    tokens: int
    logits: int


class Scheduler(Generic[S]):
    """Plans steps. Every sequence given to it must fit in the pool by itself.

    A slot enters the prefix index when it is planned, before it is filled. That is how calls
    that arrive together share a prefix, and it means that a plan must either run in full or be
    followed by `reset`.

    Without `share_prefixes`, every sequence has slots of its own. A prompt is then planned whole,
    and in one step with the identical prompts behind it, so that a runner can read it once.
    """

    def __init__(
        self,
        pool: SlotPool,
        *,
        max_sequences: int,
        max_step_tokens: int,
        max_step_logits: int,
        share_prefixes: bool = True,
        on_reset: Callable[[], None] = lambda: None,
    ) -> None:
        self.pool = pool
        self.running: list[S] = []
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        """How often a full cache has sent a sequence back to wait."""
        self._max_sequences = max_sequences
        self._max_step_tokens = max_step_tokens
        self._max_step_logits = max_step_logits
        self._share_prefixes, self._on_reset = share_prefixes, on_reset

    def __iter__(self) -> Iterator[S]:
        return iter([*self.running, *self.waiting])

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """Frees whatever the sequence holds. One that has already left is left alone."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)

    def plan(self, may_run: Callable[[S], bool] = lambda _: True) -> dict[S, Span]:
        """The next step. A span may read slots that an earlier span of the same step fills.

        A sequence that may not run keeps its place, and holds up nobody.
        """
        plan: dict[S, Span] = {}
        budget = _Budget(self._max_step_tokens, self._max_step_logits)
        # Preemption shortens the list from its end, where nothing is planned yet.
        for sequence in filter(may_run, self.running):
            count = self._next_count(sequence, budget)
            while self.pool.available < count and self.running[-1] is not sequence:
                self.preempt(self.running[-1])
                self.preemptions += 1
            if count := min(count, self.pool.available):
                plan[sequence] = self._extend(sequence, count, budget)

        latest: list[int] = []
        for sequence in filter(may_run, list(self.waiting)):
            if not self._share_prefixes and sequence.token_ids == latest:
                budget.tokens += len(latest)
            if not (budget.tokens and budget.logits and self._admit(sequence)):
                break
            plan[sequence] = self._extend(sequence, self._next_count(sequence, budget), budget)
            latest = sequence.token_ids
        return plan

    def reset(self, namespace: str | None = None, *, keep_started: bool = False) -> None:
        """Declares the cache out of date, or one namespace of it.

        Its sequences compute theirs again, unless they keep it.
        """
        self._on_reset()
        if namespace is None:
            self.pool.forget()
        else:
            self.pool.retire(namespace)
        for sequence in self.running[::-1]:
            if namespace not in (None, sequence.namespace):
                continue
            if keep_started and sequence.started:
                sequence.stale = True
            else:
                self.preempt(sequence)

    def isolate(self, sequence: S) -> bool:
        """For a sequence whose logits are not finite. Returns whether it gets another try.

        Attention multiplies hidden values by zero, so an overflow can spoil the slots of earlier
        tokens too. They may be this sequence's, or another's that it has shared.
        """
        if sequence.isolated or not self._share_prefixes:
            return False
        self.pool.retire(sequence.namespace)
        self.preempt(sequence)
        sequence.isolated = True
        return True

    def preempt(self, sequence: S) -> None:
        """Takes a sequence's slots, and puts it first in the queue."""
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def _admit(self, sequence: S) -> bool:
        if len(self.running) >= self._max_sequences:
            return False
        root = self.pool.root(sequence.namespace)
        if not sequence.isolated:
            sequence.slots.extend(self.pool.share(root, sequence.keys(0, sequence.logits_from)))
        # Without room for everyone's next token, it would be preempted at once.
        promised = sum(other.uncomputed + 1 for other in self.running)
        if self.pool.available < promised + sequence.uncomputed:
            self._release(sequence)
            return False
        if not sequence.started:
            sequence.cached_tokens = len(sequence.slots)
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _next_count(self, sequence: S, budget: _Budget) -> int:
        before_logits = sequence.logits_from - len(sequence.slots)
        count = min(sequence.uncomputed, before_logits + budget.logits)
        return count if budget.tokens and not self._share_prefixes else min(count, budget.tokens)

    def _extend(self, sequence: S, count: int, budget: _Budget) -> Span:
        slots, start = sequence.slots, len(sequence.slots)
        token_ids = sequence.token_ids[start : start + count]
        keys, root = sequence.keys(start, start + count), self.pool.root(sequence.namespace)
        shared = self._share_prefixes and not (sequence.stale or sequence.isolated)
        if shared:
            # A cached token whose logits are wanted is computed again, but stored only once.
            slots.extend(self.pool.share(slots[-1] if slots else root, keys))
        writes = [NO_SLOT] * (len(slots) - start)
        for key in keys[len(writes) :]:
            edge = (slots[-1] if slots else root, key) if shared else None
            slots.append(self.pool.allocate(edge))
            writes.append(slots[-1])
        logits = max(0, len(slots) - sequence.logits_from)
        budget.tokens = max(0, budget.tokens - count)
        budget.logits -= logits
        return Span(token_ids, start, slots, writes, logits)

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.slots)
        sequence.release()
