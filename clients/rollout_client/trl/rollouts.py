"""The trainer's end of the worker's queue."""

import queue
from collections.abc import Callable
from typing import Any

from rollout_client.training.link import ServerLink

FROM_OUTSIDE = "sampled_outside"
"""Among a sample's metrics, if a user's loop got any of its tokens by its own means."""

_POLL_SECONDS = 0.5
_OVERSIZED_IN_A_ROW = 256


class Rollouts:
    """Calls `watch` for as long as the trainer waits, and ends a wait that could last for ever."""

    def __init__(
        self, source: Any, watch: Callable[[], None], link: ServerLink, config: Any
    ) -> None:
        self._link = link
        self._source = source
        self._watch = watch
        self._config = config
        self._oversized = 0

    def qsize(self) -> Any:
        return self._source.qsize()

    def get(self, timeout: float) -> Any:
        """TRL asks again whenever this raises `queue.Empty`."""
        try:
            item = self._source.get(timeout=min(timeout, _POLL_SECONDS))
        except queue.Empty:
            self._watch()
            raise
        if not isinstance(item, int):  # A number stands for a group that was dropped.
            self._check_size(len(item.input_ids))
            if item.metrics.pop(FROM_OUTSIDE, False):
                self._link.warn_of_outside_samples("The rollout loop")
        return item

    def _check_size(self, tokens: int) -> None:
        budget = self._config.token_budget
        self._oversized = self._oversized + 1 if tokens > budget else 0
        if self._oversized == _OVERSIZED_IN_A_ROW:
            raise RuntimeError(
                f"The last {self._oversized} samples were all dropped, so no batch can be made. "
                f"The latest has {tokens:,} tokens, and token_budget is {budget:,}. Raise it, or "
                "lower max_completion_length."
            )
