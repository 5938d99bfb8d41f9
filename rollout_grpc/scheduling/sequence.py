"""A request as the scheduler sees it."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping

from rollout_grpc.scheduling.plan import EMPTY_STATE, NO_PREFIX, Span
from rollout_grpc.scheduling.prefix_cache import Node

NO_ROW = -1


class Sequence:
    """Tokens to run through the model, whose logits are wanted from some position on."""

    # Every step reads every running sequence, and a dictionary of this size is slow to read.
    __slots__ = (
        "arrival", "cache_keys", "cached_tokens", "computed", "decode_span", "draft", "group",
        "held", "in_table", "isolated", "last_snapshot", "logits_from", "max_length",
        "max_logits", "namespace", "node", "prefill_end", "prefix", "q", "row", "shared", "slots",
        "stale", "started", "state", "token_ids",
    )  # fmt: skip

    def __init__(
        self,
        token_ids: Iterable[int],
        logits_from: int,
        namespace: str = "",
        cache_keys: Mapping[int, int] | None = None,
    ) -> None:
        self.token_ids = array("q", token_ids)
        self.logits_from = logits_from
        """The first position that has not given its result. The owner moves it on."""
        self.max_logits = len(self.token_ids)
        """The most positions that may give results in one step of a prefill."""
        self.draft: list[int] = []
        """Guesses at the next tokens, which the owner may give. The next step runs them too."""
        self.max_length = len(self.token_ids)
        """No draft takes it beyond so many tokens."""
        self.namespace = namespace
        """It shares a prefix only with sequences of the same namespace."""
        self.cache_keys = cache_keys or {}
        """By position, what the prefix cache knows a token by, where that is not its id."""
        self.started = False
        """It has given a result. The owner says so."""

        # The scheduler writes the rest.
        self.arrival = 0
        self.held = False
        """It keeps its place and its cache, but does not run."""
        self.isolated = False
        """It neither reads another sequence's slots nor offers its own."""
        self.cached_tokens = 0
        """How many tokens it found in the cache before its first result."""
        self.release()

    def release(self) -> None:
        """Forgets what was computed for it. Its row and its slots have been taken back."""
        self.row = NO_ROW
        self.slots = array("i")
        self.computed = 0
        """How many tokens are computed, or planned."""
        self.in_table = 0
        """During a prefill, how many of its slots the slot table has been given."""
        self.prefill_end = len(self.token_ids)
        self.group = object()
        """One object for the sequences that were admitted together with the same tokens."""
        self.node: Node | None = None
        self.shared = 0
        """How many of its first slots belong to the prefix cache. They end at `node`."""
        self.prefix = NO_PREFIX
        self.decode_span: Span | None = None
        """Written again for each of its tokens, which costs half as much as making a new one."""
        self.state = EMPTY_STATE
        """For a recurrent model, the state after the tokens that are computed."""
        self.last_snapshot = 0
        """And the position of the latest state that it took from the cache, or gave to it."""
        self.stale = False
        """Its cache dates from before a commit, so it shares no more of it."""
        if not self.started:
            self.cached_tokens = 0

    def keys(self, start: int, stop: int) -> array[int]:
        keys = self.token_ids[start:stop]
        for position, key in self.cache_keys.items():
            if start <= position < stop:
                keys[position - start] = key
        return keys
