"""Says which recurrent state is whose, in a model with convolutions or linear attention."""

import itertools
from collections import OrderedDict, defaultdict

from rollout_grpc.scheduling.plan import EMPTY_STATE
from rollout_grpc.scheduling.prefix_cache import Node


class StatePool:
    """Each row of the batch owns a state, and the prefix cache keeps up to `snapshots` more.

    Nothing is copied. To keep a state, its row hands it to a node and takes another one, which the
    row's next span fills as it reads from the first.
    """

    def __init__(self, snapshots: int) -> None:
        self._unused = itertools.count(EMPTY_STATE + 1)
        self._max_snapshots = snapshots
        self.of_row: dict[int, int] = defaultdict(lambda: next(self._unused))
        self._snapshots: OrderedDict[int, Node] = OrderedDict()
        """Least recently used first. A node may have dropped its state since."""
        self._pinned: set[int] = set()
        """Those that a sequence will go on from."""
        self._planned: set[int] = set()

    def begin_step(self) -> None:
        self._planned.clear()

    def ready_state(self, node: Node) -> int | None:
        """A state that this step computes can be read only in the next."""
        return None if node.state in self._planned else node.state

    def touch(self, state: int) -> None:
        self._snapshots.move_to_end(state)

    def keep(self, row: int, node: Node, *, planned: bool) -> None:
        """Gives the row's state to the node, if there is room.

        One that is `planned` is still to be computed, and stays until `done_with` is called.
        """
        state = self.of_row[row]
        if node.state is None and (other := self._free_state()) is not None:
            node.state, self._snapshots[state], self.of_row[row] = state, node, other
            if planned:
                self._planned.add(state)
                self._pinned.add(state)

    def done_with(self, state: int) -> None:
        self._pinned.discard(state)

    def _free_state(self) -> int | None:
        if len(self._snapshots) < self._max_snapshots:
            return next(self._unused)
        state = next((state for state in self._snapshots if state not in self._pinned), None)
        if state is not None and (node := self._snapshots.pop(state)).state == state:
            node.state = None
        return state
