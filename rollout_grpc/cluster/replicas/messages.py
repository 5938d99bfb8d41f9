"""What the front door and a replica say to each other. Both sides send theirs in bundles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_grpc.core.generation import Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.scoring import Scores
from rollout_grpc.core.sizes import piece_numbers

WINDOW = 1 << 17
"""In numbers, how far a stream may run ahead of its reader before its engine holds it back."""


def size_of(piece: object) -> int:
    """About how many numbers a stream's piece holds."""
    # Anything else stands for a bucket in the object store.
    return piece_numbers(piece) if isinstance(piece, Sample | Scores) else WINDOW // 4


class Call(NamedTuple):
    """Starts a method of `Operations`. Calls start in the order in which they were made."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Cancel(NamedTuple):
    number: int


class Credit(NamedTuple):
    """The stream's reader has taken so much."""

    number: int
    size: int


Order = Call | Cancel | Credit


class Reply(NamedTuple):
    """A stream's piece, which has a size, or else a call's result or `RolloutError`."""

    number: int
    value: Any
    size: int = 0


@dataclass(frozen=True, slots=True)
class Greeting:
    host: str
    process_id: int
    description: str
    info: ServerInfo
