"""What the scheduler hands to a runner for one step."""

from array import array
from dataclasses import dataclass

NO_SLOT = -1


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. It holds until the next step is planned."""

    token_ids: list[int]
    start: int
    """The position of the first token."""
    slots: "array[int]"
    """The cache slot of every position, from 0 to the span's end."""
    writes: list[int]
    """Per token, the slot to fill, or `NO_SLOT` where another sequence has filled it."""
    logits: int
    """How many of the last tokens need logits."""
