"""What the router and a replica send each other. Both sides send their messages in lists."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.info import ServerInfo

WINDOW = 1 << 17
"""In numbers, how far a stream may run ahead of its reader before its engine holds it back."""


class Call(NamedTuple):
    """Starts a method of `Operations`. Calls start in the order in which they were made.

    `Link.call` and `Link.stream` have checked the arguments' types against the method.
    """

    number: int
    method: Callable[..., Any]
    arguments: tuple[Any, ...]


class Cancel(NamedTuple):
    number: int


class Credit(NamedTuple):
    """The stream's reader has taken so much."""

    number: int
    size: int


Command = Call | Cancel | Credit


class Piece(NamedTuple):
    """One item of a stream. Its `size` counts against the stream's window."""

    number: int
    value: Any
    size: int


class Returned(NamedTuple):
    """The call or the stream has ended well."""

    number: int
    value: Any


class Raised(NamedTuple):
    number: int
    error: RolloutError


Reply = Piece | Returned | Raised


@dataclass(frozen=True, slots=True)
class Handshake:
    """What a replica says of itself once it has started."""

    host: str
    ip: str
    process_id: int
    description: str
    info: ServerInfo
