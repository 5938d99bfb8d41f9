"""The way by which an update's batches reach replicas without passing through the router."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class RelayRequest:
    update_id: str
    sender: int
    tls: bool
    shares_memory: bool
    on_loopback: bool


@dataclass(frozen=True, slots=True)
class Relay:
    """A sender writes to the first address, and each replica passes the batches on to the next.

    `ticket` admits a caller for one update. With a `certificate`, the replicas speak TLS.
    `window` is how many batches a sender may have under way.
    """

    addresses: tuple[str, ...]
    ticket: str = field(repr=False)
    certificate: bytes
    window: int
