"""A request as the scheduler sees it."""

from array import array
from collections.abc import Iterable


class Sequence:
    """Tokens to run through the model, whose logits are wanted from some position on."""

    def __init__(
        self,
        token_ids: Iterable[int],
        logits_from: int,
        namespace: str = "",
        prompt_keys: tuple[int, ...] = (),
    ) -> None:
        self.token_ids = list(token_ids)
        self.logits_from = logits_from
        """The first position whose logits are still wanted. The owner moves it on."""
        self.namespace = namespace
        """It shares a prefix only with sequences of the same namespace."""
        self.slots = array("i")
        """One for each token that is computed, or planned for this step."""
        self.cached_tokens = 0
        """How many tokens it found in the cache before its first result."""
        self.stale = False
        """Its cache dates from before a commit, so it shares none of it."""
        self.isolated = False
        """It neither reads another sequence's slots nor offers its own."""
        self._first_logits = logits_from
        self._prompt_keys = prompt_keys

    @property
    def started(self) -> bool:
        """Whether it has given a result."""
        return self.logits_from > self._first_logits

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) - len(self.slots)

    def release(self) -> None:
        """Forgets what was computed for it. The pool has its slots back."""
        del self.slots[:]
        self.stale = False

    def keys(self, start: int, stop: int) -> list[int]:
        """What the cache knows these tokens by: their ids, unless the prompt came with keys."""
        keyed = self._prompt_keys[start:stop]
        return [*keyed, *self.token_ids[start + len(keyed) : stop]]
