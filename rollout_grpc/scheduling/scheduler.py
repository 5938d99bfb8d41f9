"""Admits sequences in order of arrival, and shares each step among those that run."""

from __future__ import annotations

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Generic, TypeVar

from rollout_grpc.scheduling.cache_manager import CacheManager
from rollout_grpc.scheduling.plan import Span
from rollout_grpc.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True, kw_only=True)
class Limits:
    sequences: int
    step_tokens: int
    step_logits: int
    chunked_prefill: bool = True
    """Without it a prompt is planned whole, even if it has more than `step_tokens`."""


@dataclass(slots=True)
class _Budget:
    tokens: int
    logits: int

    def add(self, tokens: int, logits: int) -> None:
        self.tokens += tokens
        self.logits += logits


class Scheduler(Generic[S]):
    """Plans steps. Every sequence given to it must fit in the cache by itself.

    A prompt enters the prefix cache when it is planned, before it is computed. That is how calls
    that arrive together share it, and it means that a plan must either run in full or be followed
    by `reset`. A step may be planned while the one before it has not given its results.

    Planning takes time for each running sequence, and none for those that wait.
    """

    def __init__(self, cache: CacheManager, limits: Limits) -> None:
        self.cache, self.limits = cache, limits
        self.running: dict[S, None] = {}
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.parked: dict[S, None] = {}
        """They wait too, but are held, so that planning need not look at them."""
        self.preemptions = 0
        """How often a lack of room has sent a sequence back to wait."""
        self._arrivals = itertools.count()
        self._free_rows: list[int] = []
        self._suspects: set[S] = set()

    def __iter__(self) -> Iterator[S]:
        return iter([*self.running, *self.waiting, *self.parked])

    def __contains__(self, sequence: S) -> bool:
        return sequence in self.running or sequence in self.waiting or sequence in self.parked

    def add(self, sequence: S, *, held: bool = False) -> None:
        sequence.arrival, sequence.held = next(self._arrivals), held
        (self.parked if held else self.waiting)[sequence] = None

    def remove(self, sequence: S) -> None:
        """Frees whatever the sequence holds. One that has already left is left alone."""
        if sequence in self.running:
            del self.running[sequence]
            self._free_rows.append(sequence.row)
            self.cache.release(sequence)
        else:
            self.waiting.pop(sequence, None)
            self.parked.pop(sequence, None)

    def preempt(self, sequence: S) -> None:
        """Takes a sequence's slots, and puts it first in the queue."""
        self.remove(sequence)
        if sequence.held:
            self.parked[sequence] = None
        else:
            self.waiting[sequence] = None
            self.waiting.move_to_end(sequence, last=False)

    def review(self, sequences: Iterable[S], may_run: Callable[[S], bool]) -> None:
        """Holds those that may not run, and lets the others go on from their place in the queue."""
        freed = []
        for sequence in sequences:
            sequence.held = not may_run(sequence)
            if sequence.held and sequence in self.waiting:
                self.parked[sequence] = self.waiting.pop(sequence)
            elif not sequence.held and sequence in self.parked:
                del self.parked[sequence]
                freed.append(sequence)
        if freed:
            queue = sorted([*self.waiting, *freed], key=attrgetter("arrival"))
            self.waiting = OrderedDict.fromkeys(queue)

    def reset(
        self, namespace: str | None = None, keeps: Callable[[S], bool] = lambda _: False
    ) -> None:
        """Declares the cache out of date, or one namespace of it.

        Its sequences compute theirs again, unless they keep it.
        """
        self.cache.drop(namespace)
        for sequence in list(reversed(self.running)):
            if namespace in (None, sequence.namespace):
                sequence.stale = True
                if not keeps(sequence):
                    self.preempt(sequence)

    def isolate(self, sequence: S) -> bool:
        """For a sequence whose logits are not finite. Returns whether it gets another try.

        Attention multiplies hidden values by zero, so an overflow can spoil the slots of earlier
        tokens too. They may be this sequence's, or another's that it has shared.
        """
        if sequence.isolated or not self.cache.share_prefixes:
            return False
        sequence.isolated = True
        self.cache.drop(sequence.namespace)
        self.preempt(sequence)
        return True

    def run_alone(self, sequences: Iterable[S]) -> None:
        """Each of these gets the steps to itself, up to its next result."""
        self._suspects = set(sequences)

    def unfinished_prefills(self) -> list[S]:
        """Those that would lose work in a `reset`."""
        prefills = [s for s in self.running if s.computed < s.prefill_end]
        begun = {s.group for s in prefills if s.computed}
        return [s for s in prefills if s.group in begun]

    def plan(self) -> dict[S, Span]:
        """The next step. A span may read slots that an earlier span of the same step fills.

        Decoding comes first, but leaves prompts and scoring a quarter of the step if there are any.
        """
        self.cache.begin_step()
        decodes, prefills = self._admit()
        if self._suspects:
            decodes, prefills = self._one_suspect(decodes, prefills)
        limits, plan = self.limits, dict[S, Span]()
        spare = _Budget(0, 0)
        if prefills:
            spare = _Budget(limits.step_tokens // 4, min(len(prefills), limits.step_logits // 4))
        budget = _Budget(limits.step_tokens - spare.tokens, limits.step_logits - spare.logits)
        self._plan_decodes(decodes, budget, plan)
        if prefills:
            budget.add(spare.tokens, spare.logits)
            self._plan_prefills(prefills, budget, plan)
        for sequence in [s for s in decodes if s.draft and self.cache.can_rewind]:
            plan[sequence] = self._with_draft(sequence, plan[sequence], budget)
        if self._suspects:
            self._suspects -= {sequence for sequence, span in plan.items() if span.logits}
        return plan

    # Admission

    def _admit(self) -> tuple[list[S], list[S]]:
        """Fills the batch. The cache then has room for all that its decodes and prefills lack."""
        decodes, prefills = self._runnable()
        if self._lacking(decodes, prefills) > self.cache.available:
            while self._lacking(decodes, prefills) > self.cache.available:
                self._make_room(self._last_held() or next(reversed(self.running)))
                decodes, prefills = self._runnable()
            # Nobody comes in now. A preempted sequence may still await its last token.
            return decodes, prefills
        # Without room for everyone's next token too, a newcomer would be preempted at once.
        promised = self._lacking(decodes, prefills) + len(decodes) + len(prefills)
        while self.waiting:
            sequence, lacking = next(iter(self.waiting)), None
            if len(self.running) < self.limits.sequences:
                lacking = self._start(sequence, prefills[-1] if prefills else None, promised)
            if lacking is not None:
                prefills.append(sequence)
                promised += lacking + 1
            elif held := self._last_held():
                self._make_room(held)
            else:
                break
        return decodes, prefills

    def _runnable(self) -> tuple[list[S], list[S]]:
        ready = [s for s in self.running if s.computed < len(s.token_ids) and not s.held]
        if not (prefills := [s for s in ready if s.computed < s.prefill_end]):
            return ready, prefills
        for sequence in prefills:
            self.cache.reuse(sequence)
        return [s for s in ready if s.computed >= s.prefill_end], prefills

    def _lacking(self, decodes: list[S], prefills: list[S]) -> int:
        once = {s.group if self.cache.shares(s) else s: s for s in prefills}
        return len(decodes) + sum(s.prefill_end - len(s.slots) for s in once.values())

    def _start(self, sequence: S, previous: S | None, promised: int) -> int | None:
        """Moves a sequence into the batch if it fits, and then says how many slots it lacks."""
        sequence.prefill_end = len(sequence.token_ids)
        self.cache.reuse(sequence)
        lacking = sequence.prefill_end - len(sequence.slots)
        if previous and self._are_twins(previous, sequence):
            sequence.group = previous.group
            lacking = 0 if self.cache.shares(sequence) else lacking
        if promised + lacking > self.cache.available:
            self.cache.release(sequence)
            return None
        sequence.row = self._free_rows.pop() if self._free_rows else len(self.running)
        self.running[sequence] = self.waiting.pop(sequence)
        return lacking

    def _are_twins(self, first: S, second: S) -> bool:
        """Whether they want the logits of the same one token, and can share the work for it."""
        return (
            first.logits_from == second.logits_from == len(first.token_ids) - 1
            and first.token_ids == second.token_ids
            and (first.namespace, first.cache_keys) == (second.namespace, second.cache_keys)
            and not (first.stale or first.isolated or second.isolated)
            and first.node is second.node
        )

    def _one_suspect(self, decodes: list[S], prefills: list[S]) -> tuple[list[S], list[S]]:
        self._suspects = set(filter(self.__contains__, self._suspects))
        for sequence in filter(self._suspects.__contains__, decodes):
            return [sequence], []
        for sequence in filter(self._suspects.__contains__, prefills):
            return [], [sequence]
        return decodes, prefills

    def _last_held(self) -> S | None:
        return next((sequence for sequence in reversed(self.running) if sequence.held), None)

    def _make_room(self, victim: S) -> None:
        self.preempt(victim)
        self.preemptions += 1

    # Sharing a step

    def _plan_decodes(self, decodes: list[S], budget: _Budget, plan: dict[S, Span]) -> None:
        del decodes[min(budget.tokens, budget.logits) :]
        budget.add(-len(decodes), -len(decodes))
        for s, slot in zip(decodes, self.cache.allocate(len(decodes)), strict=True):
            plan[s] = span = s.decode_span = s.decode_span or _decode_span(s)
            span.start = start = s.computed
            span.token_ids[0], span.slots[0], s.computed = s.token_ids[start], slot, start + 1
            s.slots.append(slot)

    def _plan_prefills(self, prefills: list[S], budget: _Budget, plan: dict[S, Span]) -> None:
        """The oldest gets half of the budget or more, and the shortest get the rest."""
        leaders = self.cache.leaders(prefills)
        followers = [(s, leader) for s, leader in leaders.items() if leader is not s]
        oldest, *others = [s for s, leader in leaders.items() if leader is s]
        tokens = min(_remaining(oldest), (budget.tokens + 1) // 2)
        wanted = oldest.computed + tokens - max(oldest.computed, oldest.logits_from)
        logits = max(0, min(wanted, oldest.max_logits, (budget.logits + 1) // 2))
        budget.add(-tokens, -logits)
        for sequence in sorted(others, key=_remaining):
            self._plan_chunk(sequence, budget, plan)
        budget.add(tokens, logits)
        self._plan_chunk(oldest, budget, plan)
        for sequence, leader in followers:
            if self.cache.share_prefixes:
                self._plan_chunk(sequence, budget, plan, follows=True)
            elif budget.logits and not _remaining(leader):
                # In the step that ends the leader's prefill, a runner can give it a copy for free.
                self._plan_chunk(sequence, _Budget(_remaining(sequence), 1), plan)
                budget.logits -= 1

    def _plan_chunk(
        self, sequence: S, budget: _Budget, plan: dict[S, Span], *, follows: bool = False
    ) -> None:
        if not budget.tokens:
            return
        allowed = self.cache.chunk(sequence, follows=follows)
        start = allowed.start
        first_logits = max(start, sequence.logits_from)
        stop = min(allowed.stop, first_logits + min(budget.logits, sequence.max_logits))
        if self.limits.chunked_prefill:
            stop = min(stop, start + budget.tokens)
        if stop == start:
            return
        writes, logits = self.cache.extend(sequence, stop), max(0, stop - first_logits)
        tokens, slots = sequence.token_ids[start:stop], sequence.slots[sequence.in_table : stop]
        plan[sequence] = Span(sequence.row, start, tokens, slots, writes, logits, sequence.prefix)
        self.cache.take_states(sequence, plan[sequence])
        sequence.computed = sequence.in_table = stop
        budget.add(-min(budget.tokens, stop - start), -logits)

    def _with_draft(self, sequence: S, span: Span, budget: _Budget) -> Span:
        """A draft gets what the step has left, and gives its slots back if it is wrong."""
        room = min(self.cache.available, sequence.max_length - sequence.computed - 1)
        count = max(0, min(len(sequence.draft), budget.tokens, budget.logits, room))
        slots = self.cache.allocate(count)
        tokens = span.token_ids + array("q", sequence.draft[:count])
        sequence.slots += slots
        sequence.computed += count
        sequence.draft = []
        budget.add(-count, -count)
        return replace(
            span,
            token_ids=tokens,
            slots=span.slots + slots,
            writes=1 + count,
            logits=1 + count,
            drafted=count,
        )


def _decode_span(sequence: Sequence) -> Span:
    states = sequence.state, sequence.state
    return Span(sequence.row, 0, array("q", [0]), array("i", [0]), 1, 1, sequence.prefix, states)


def _remaining(sequence: Sequence) -> int:
    return sequence.prefill_end - sequence.computed
