"""The latest completions of the latest prompts."""

from __future__ import annotations

from array import array
from collections import OrderedDict

SAMPLES_PER_PROMPT = 16
CAPACITY = 1 << 20
"""In tokens of 8 bytes."""
# An array, and the list and the entry of its prompt, take at most as much memory as so many tokens.
OVERHEAD = 48


class History:
    """The prompt that has gone longest without a new completion is forgotten first."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._completions: OrderedDict[int, list[array[int]]] = OrderedDict()
        self.size = 0

    def __getitem__(self, prompt_key: int) -> list[array[int]]:
        return self._completions.get(prompt_key, [])

    def add(self, prompt_key: int, token_ids: array[int]) -> None:
        completions = self._completions.setdefault(prompt_key, [])
        self._completions.move_to_end(prompt_key)
        completions.append(token_ids)
        self.size += _size(token_ids)
        if len(completions) > SAMPLES_PER_PROMPT:
            self.size -= _size(completions.pop(0))
        while self.size > self._capacity:
            self.size -= sum(map(_size, self._completions.popitem(last=False)[1]))


def _size(token_ids: array[int]) -> int:
    return len(token_ids) + OVERHEAD
