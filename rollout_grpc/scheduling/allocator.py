"""Hands out the KV cache's slots. A slot holds one token's keys and values."""

from __future__ import annotations

from array import array


class SlotAllocator:
    """It prefers slots that were used before, since an untouched one costs a CPU no memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self._returned = array("i")

    @property
    def returned(self) -> int:
        """How many of the free slots were used before."""
        return len(self._returned)

    def take(self, count: int) -> array[int]:
        first_untouched = self.capacity - self.free + self.returned
        kept = max(0, self.returned - count)
        slots = self._returned[kept:]
        del self._returned[kept:]
        slots.extend(range(first_untouched, first_untouched + count - len(slots)))
        self.free -= count
        return slots

    def give_back(self, slots: array[int]) -> None:
        self._returned += slots
        self.free += len(slots)
