"""The cache's slots, one per token, and the index that finds a prefix among them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Reversible


class SlotPool:
    """Counts who holds each slot, and keeps released prefixes until their room is needed.

    The index is a trie whose edges are `(parent slot, key)`. Whoever holds a slot holds its
    parent too, and sequences release from their end, so a child is always evicted before its
    parent, and no edge outlives the meaning of its parent's number.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        """Slots that live sequences hold."""
        # Grows only when no slot can be used again, so untouched cache costs no memory.
        self._holders: list[int] = []
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._slot_at: dict[tuple[int, int], int] = {}
        self._edge_to: dict[int, tuple[int, int]] = {}
        self._roots: dict[str, int] = {}
        self._unused_roots = itertools.count(-1, -1)

    @property
    def available(self) -> int:
        return self.capacity - self.used

    def root(self, namespace: str) -> int:
        """The parent of a first token. Namespaces share nothing."""
        if namespace not in self._roots:
            self._roots[namespace] = next(self._unused_roots)
        return self._roots[namespace]

    def share(self, parent: int, keys: Iterable[int]) -> list[int]:
        """Holds and returns the slots of as many of the keys as are cached after `parent`."""
        slots = []
        for key in keys:
            slot = self._slot_at.get((parent, key))
            if slot is None:
                break
            if not self._holders[slot]:
                del self._evictable[slot]
                self.used += 1
            self._holders[slot] += 1
            slots.append(slot)
            parent = slot
        return slots

    def allocate(self, edge: tuple[int, int] | None) -> int:
        """Holds a slot for the caller to fill. Others find it only if it has an `edge`."""
        if self._blank:
            slot = self._blank.pop()
        elif len(self._holders) < self.capacity:
            slot = len(self._holders)
            self._holders.append(0)
        else:
            slot, _ = self._evictable.popitem(last=False)
            del self._slot_at[self._edge_to.pop(slot)]
        self._holders[slot] = 1
        self.used += 1
        if edge is not None:
            self._slot_at[edge] = slot
            self._edge_to[slot] = edge
        return slot

    def release(self, slots: Reversible[int]) -> None:
        """Lets go of all the slots of one sequence."""
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if self._holders[slot]:
                continue
            self.used -= 1
            if slot in self._edge_to:
                self._evictable[slot] = None
            else:
                self._blank.append(slot)

    def retire(self, namespace: str) -> None:
        """Nobody finds that namespace's prefixes again. They leave as their room is needed."""
        self._roots.pop(namespace, None)

    def forget(self) -> None:
        """Empties the index. Held slots stay with their holders, but nobody else finds them."""
        self._blank.extend(self._evictable)
        self._evictable.clear()
        self._slot_at.clear()
        self._edge_to.clear()
