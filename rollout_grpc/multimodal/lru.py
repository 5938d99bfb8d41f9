"""A cache that is bounded by the size of its tensors."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from rollout_grpc.model.conventions import size_of

T = TypeVar("T")


class LRUCache(Generic[T]):
    """It always keeps its latest value, however large."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._values: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def find(self, key: Hashable) -> T | None:
        if key not in self._values:
            return None
        self._values.move_to_end(key)
        return self._values[key][0]

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._values:
            value = compute()
            self._values[key] = value, size_of(value)
            self._bytes += self._values[key][1]
        self._values.move_to_end(key)
        while self._bytes > self._max_bytes and len(self._values) > 1:
            self._bytes -= self._values.popitem(last=False)[1][1]
        return self._values[key][0]

    def clear(self) -> None:
        self._values.clear()
        self._bytes = 0
