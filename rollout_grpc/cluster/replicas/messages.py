"""What the front door and a replica say to each other. Both sides send theirs in bundles."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_grpc.core.generation import Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.scoring import Scores

WINDOW = 1 << 17
"""In numbers, how far a stream may run ahead of its reader before its engine holds it back."""
_NUMBERS_PER_PIECE = 32


def size_of(piece: object) -> int:
    """About how many numbers a stream's piece holds."""
    if isinstance(piece, Scores):
        return _NUMBERS_PER_PIECE + sum(8 + 2 * len(p.top.token_ids) for p in piece.positions)
    if not isinstance(piece, Sample):  # It stands for a parcel in the object store.
        return WINDOW // 4
    size = _NUMBERS_PER_PIECE + 3 * len(piece.token_ids) + len(piece.prompt_token_ids)
    size += sum(2 * len(top.token_ids) for top in piece.top_logprobs)
    size += sum(map(len, piece.sampling_masks))
    return size + sum(len(layers) * len(layers[0]) for layers in piece.routed_experts if layers)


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
