"""Gives sequences their slots, from the prefix cache where it can and else from the allocator."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from typing import TypeVar

from rollout_grpc.scheduling.allocator import SlotAllocator
from rollout_grpc.scheduling.plan import Prefix, Span
from rollout_grpc.scheduling.prefix_cache import Node, PrefixCache
from rollout_grpc.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)

_PREFIX_LENGTHS = tuple(1 << power for power in range(0, 22, 2))


class CacheManager:
    """A prompt enters the prefix cache as it is planned, and sampled tokens on their release."""

    can_rewind = True
    """Tokens can be taken back, and a step can be run again."""
    states = 0
    """How many recurrent states its spans may name."""

    def __init__(self, capacity: int, *, share_prefixes: bool = True) -> None:
        self.capacity, self.share_prefixes = capacity, share_prefixes
        self._allocator = SlotAllocator(capacity)
        self._prefixes = PrefixCache(self._allocator.give_back)
        self.drop = self._prefixes.drop

    @property
    def available(self) -> int:
        return self._allocator.free + self._prefixes.idle_slots

    @property
    def used(self) -> int:
        """Slots that running sequences hold."""
        return self.capacity - self.available

    def shares(self, sequence: Sequence) -> bool:
        return self.share_prefixes and not (sequence.stale or sequence.isolated)

    def allocate(self, count: int) -> array[int]:
        self._prefixes.evict_dropped(count - self._allocator.returned)
        self._prefixes.evict(count - self._allocator.free)
        return self._allocator.take(count)

    def reuse(self, sequence: Sequence) -> None:
        """Moves a prefill past whatever others have computed or planned by now."""
        if not self.shares(sequence):
            return
        node = sequence.node or self._prefixes.root(sequence.namespace)
        wanted = sequence.keys(sequence.shared, sequence.prefill_end)
        sequence.node, slots = self._prefixes.match(node, wanted)
        sequence.slots += slots
        sequence.shared += len(slots)
        self._skip_cached(sequence)

    def leaders(self, prefills: list[S]) -> dict[S, S]:
        """For each prefill, the first one that would compute the same token next. That one does."""
        first: dict[Hashable, S] = {}
        return {s: first.setdefault(self._next_work(s), s) for s in prefills}

    def begin_step(self) -> None:
        """Comes before each plan."""

    def chunk(self, sequence: Sequence, *, follows: bool) -> range:
        """The positions that a prefill's next span may have. It `follows` if it is no leader."""
        self.reuse(sequence)
        return range(sequence.computed, sequence.prefill_end)

    def take_states(self, sequence: Sequence, span: Span) -> None:
        """Completes a prefill's span, just after `extend`."""

    def extend(self, sequence: Sequence, stop: int) -> int:
        """Just after `reuse`, gives a prefill slots up to `stop`. Returns how many are new."""
        slots = self.allocate(max(0, stop - len(sequence.slots)))
        sequence.slots += slots
        if sequence.node and self.shares(sequence):
            if slots:
                keys = sequence.keys(sequence.shared, stop)
                sequence.node = self._prefixes.insert(sequence.node, keys, slots)
                sequence.shared = stop
            lengths = [*(length for length in _PREFIX_LENGTHS if length < stop), stop]
            some_slots = array("i", [sequence.slots[length - 1] for length in lengths])
            sequence.prefix = Prefix(some_slots.tobytes(), stop)
        return len(slots)

    def cut(self, sequence: Sequence, length: int) -> None:
        """Takes back the slots of tokens after the prefill that turned out to be wrong."""
        self._allocator.give_back(sequence.slots[length:])
        del sequence.slots[length:]
        sequence.computed = length

    def release(self, sequence: Sequence) -> None:
        own = sequence.slots[sequence.shared :]
        if node := sequence.node:
            keys = sequence.keys(sequence.shared, self._reusable(sequence))
            if keys and self.shares(sequence):
                node, known = self._prefixes.match(node, keys)
                if new := own[len(known) : len(keys)]:
                    node = self._prefixes.insert(node, keys[len(known) :], new)
                    del own[len(known) : len(keys)]
            self._on_release(sequence, node)
            self._prefixes.release(node)
        self._allocator.give_back(own)
        sequence.release()

    def _reusable(self, sequence: Sequence) -> int:
        """How many of its tokens the prefix cache may have. A draft's may still prove wrong."""
        return min(sequence.computed, sequence.logits_from)

    def _on_release(self, sequence: Sequence, node: Node) -> None:
        """The sequence's tokens have entered the prefix cache, and end at `node`."""

    def _skip_cached(self, sequence: Sequence) -> None:
        # A cached token whose logits are wanted is computed again, but stored only once.
        self._skip_to(sequence, min(sequence.shared, sequence.logits_from))

    def _skip_to(self, sequence: Sequence, position: int) -> None:
        if (skipped := position - sequence.computed) > 0:
            sequence.computed = position
            sequence.cached_tokens += 0 if sequence.started else skipped

    def _next_work(self, sequence: Sequence) -> Hashable:
        if not self.share_prefixes:
            return sequence.group
        return self._continuation(sequence) if sequence.shared == sequence.computed else sequence

    def _continuation(self, sequence: Sequence) -> Hashable:
        """The same for the prefills that would add the same token to the prefix cache next."""
        if self.shares(sequence) and (at := sequence.shared) < sequence.prefill_end:
            return sequence.node, sequence.keys(at, at + 1)[0]
        return sequence
