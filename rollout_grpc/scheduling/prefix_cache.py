"""A radix tree that finds the slots of a prefix which was computed before."""

from __future__ import annotations

from array import array
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass(slots=True, eq=False)
class Node:
    """A run of tokens. Whoever holds a node holds all the nodes above it too."""

    parent: Node | None
    epoch: int
    keys: array[int] = field(default_factory=lambda: array("q"))
    slots: array[int] = field(default_factory=lambda: array("i"))
    children: dict[int, Node] = field(default_factory=dict)
    """By their first key."""
    holders: int = 0
    state: int | None = None
    """A model's recurrent state after the run's last token. It is dropped with that token."""


class PrefixCache:
    """It owns the slots that are inserted, and hands them to `free` when it evicts them."""

    def __init__(self, free: Callable[[array[int]], None]) -> None:
        self.idle_slots = 0
        """Slots that nobody holds, and that can be evicted."""
        self._free = free
        self._epoch = 0
        self._roots: dict[str, Node] = {}
        # Least recently used first. A path is released from its end, so children precede parents.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._dropped: deque[OrderedDict[Node, None]] = deque()

    def root(self, namespace: str) -> Node:
        """Namespaces share nothing."""
        if namespace not in self._roots:
            self._roots[namespace] = Node(None, self._epoch)
        return self._roots[namespace]

    def match(self, node: Node, keys: array[int]) -> tuple[Node, array[int]]:
        """Holds as many of the keys as are cached after `node`. Gives their last node and slots."""
        slots = array("i")
        while len(slots) < len(keys) and (child := node.children.get(keys[len(slots)])):
            length = _common_length(child.keys, keys[len(slots) : len(slots) + len(child.keys)])
            if length < len(child.keys):
                child = self._split(node, child, length)
            if not child.holders:
                self._idle.pop(child, None)
                self.idle_slots -= length
            child.holders += 1
            slots += child.slots
            node = child
        return node, slots

    def insert(self, node: Node, keys: array[int], slots: array[int]) -> Node:
        """Adds and holds a run that `match` did not find after `node`, which the caller holds."""
        if node.holders == 1 and not node.children and node.state is None:
            node.keys += keys
            node.slots += slots
            return node
        child = node.children[keys[0]] = Node(node, node.epoch, keys[:], slots[:], holders=1)
        return child

    def ancestor(self, node: Node, tokens_back: int) -> Node:
        """The node that ends so many tokens before the end of `node`, which the caller holds."""
        while tokens_back >= len(node.keys) and node.parent:
            node, tokens_back = node.parent, tokens_back - len(node.keys)
        if tokens_back and node.parent:
            return self._split(node.parent, node, len(node.keys) - tokens_back)
        return node

    def release(self, node: Node) -> None:
        """Lets go of the path that ends at `node`."""
        while parent := node.parent:
            node.holders -= 1
            if not node.holders and node.epoch == self._epoch:
                self._idle[node] = None
                self.idle_slots += len(node.slots)
            elif not node.holders:
                self._remove(node)
            node = parent

    def drop(self, namespace: str | None = None) -> None:
        """In constant time, hides what is cached, or one namespace of it, from later sequences.

        Its slots come back as they are evicted. Those that are held stay with their holders.
        """
        if namespace is not None:
            self._roots.pop(namespace, None)
            return
        if self._idle:
            self._dropped.append(self._idle)
        self._epoch, self._roots, self._idle = self._epoch + 1, {}, OrderedDict()

    def evict_dropped(self, count: int) -> None:
        """Frees up to so many slots that nobody can find any more."""
        while count > 0 and self._dropped:
            count -= self._evict_oldest(self._dropped[0], count)
            if not self._dropped[0]:
                self._dropped.popleft()

    def evict(self, count: int) -> None:
        """Frees so many slots, from the ends of the prefixes that were used longest ago."""
        while count > 0:
            count -= self._evict_oldest(self._idle, count)

    def _evict_oldest(self, idle: OrderedDict[Node, None], count: int) -> int:
        node = next(iter(idle))
        if count < len(node.slots):
            self._free(node.slots[-count:])
            del node.keys[-count:], node.slots[-count:]
            node.state = None
        else:
            count = len(node.slots)
            del idle[node]
            self._remove(node)
        self.idle_slots -= count
        return count

    def _remove(self, node: Node) -> None:
        assert node.parent is not None
        del node.parent.children[node.keys[0]]
        self._free(node.slots)

    def _split(self, parent: Node, node: Node, length: int) -> Node:
        """Moves the run's start into a new node above it, so that `node` ends where it did."""
        start = Node(parent, node.epoch, node.keys[:length], node.slots[:length])
        node.keys, node.slots, node.parent = node.keys[length:], node.slots[length:], start
        start.holders, start.children[node.keys[0]] = node.holders, node
        parent.children[start.keys[0]] = start
        return start


def _common_length(first: array[int], second: array[int]) -> int:
    if first == second:
        return len(first)
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.array(first[:length]) != np.array(second[:length]))
    return int(differences[0]) if len(differences) else length
