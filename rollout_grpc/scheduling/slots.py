"""The cache's slots, one per token, and the index that finds a prefix among them."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible

ROOT = -1
"""The parent of a sequence's first token."""


class SlotPool:
    """Counts who holds each slot, and keeps released prefixes until their room is needed.

    The index is a trie whose edges are `(parent slot, token)`. Whoever holds a slot holds its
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

    @property
    def available(self) -> int:
        return self.capacity - self.used

    def share(self, parent: int, token_ids: Iterable[int]) -> list[int]:
        """Holds and returns the slots of as many of the tokens as are cached after `parent`."""
        slots = []
        for token in token_ids:
            slot = self._slot_at.get((parent, token))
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

    def forget(self) -> None:
        """Empties the index. Held slots stay with their holders, but nobody else finds them."""
        self._blank.extend(self._evictable)
        self._evictable.clear()
        self._slot_at.clear()
        self._edge_to.clear()
