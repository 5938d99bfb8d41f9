"""The router's part in a relay: it puts the replicas in a chain, and checks what each has got."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import secrets
import socket

from rollout_grpc.cluster.replicas.certificate import Certificate
from rollout_grpc.cluster.replicas.link import Link, ReplicaLostError
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.core.errors import (
    CorruptUpdateError,
    InvalidRequestError,
    ServerError,
    UnavailableError,
)
from rollout_grpc.core.relay import Relay, RelayRequest
from rollout_grpc.core.weights import Batch, TensorSpec

_log = logging.getLogger(__name__)
# Batches under way, besides the one that each replica is busy with. The senders share them.
_SPARE_BATCHES = 8
_LEAST_WINDOW = 4


class Chain:
    """The replicas of one update. Those of one machine are neighbours, so it receives one copy."""

    def __init__(self, links: list[Link], senders: int) -> None:
        self._links = sorted(links, key=lambda link: link.handshake.ip)
        self.senders = senders
        self._relay: Relay | None = None
        self._asked: set[int] = set()
        self._direct: set[int] = set()
        """The senders that wrote to the router after they had asked for the relay."""
        self._relayed: dict[int, int] = {}

    def suits(self, request: RelayRequest) -> bool:
        replicas = [link.handshake for link in self._links]
        if request.shares_memory and all(r.host == socket.gethostname() for r in replicas):
            return False  # One copy in the object store serves them all.
        return request.on_loopback or not any(
            ipaddress.ip_address(replica.ip).is_loopback for replica in replicas
        )

    async def open(self, sender: int, certificate: Certificate | None) -> Relay | None:
        """What the sender has written to the router must be staged by now."""
        self._relay = self._relay or await self._link_up(certificate)
        if self._relay is None or (certificate and not self._relay.certificate):
            return None
        self._asked.add(sender)
        return self._relay

    def note(self, batch: Batch) -> None:
        """Of every batch that comes to the router."""
        if (batch.tensors or batch.chunks) and batch.sender in self._asked:
            self._direct.add(batch.sender)
        if batch.relayed:
            self._relayed[batch.sender] = batch.relayed
        # Replicas might stage the two kinds in different orders, and so mix up the tensors.
        if batch.sender in self._relayed and batch.sender not in self._asked - self._direct:
            raise InvalidRequestError(
                "A sender that relays must call OpenRelay, and then relay all of its batches."
            )

    async def close(self) -> list[TensorSpec]:
        """Returns the relayed declarations. A replica that has missed a batch serves no more."""
        if self._relay is None:
            return []
        counts = {link: link.call(Operations.close_relay) for link in self._links}
        await asyncio.wait(counts.values())
        whole = []
        for link, count in counts.items():
            with contextlib.suppress(ReplicaLostError, ServerError):
                whole += [link] if count.result() == self._relayed else []
        if not whole and not all(link.closed.done() for link in self._links):
            raise CorruptUpdateError(
                f"No replica has staged just the {sum(self._relayed.values()):,} batches that "
                "relayed_batches counts. Nothing was committed. Send the update again."
            )
        for link in set(self._links) - set(whole):
            link.close("It missed a part of an update.")
        for link in whole:
            with contextlib.suppress(ReplicaLostError):
                return await link.call(Operations.relayed_tensors)
        raise UnavailableError("Every replica died during the update. Send it again, whole.")

    async def _link_up(self, certificate: Certificate | None) -> Relay | None:
        ports = {link: link.call(Operations.listen, certificate) for link in self._links}
        addresses: dict[Link, str] = {}
        for link, port in ports.items():
            try:
                addresses[link] = await port
            except ReplicaLostError:
                pass
            except ServerError as error:
                _log.warning("The update goes through the router. %s", error)
                return None
        if not addresses:
            return None
        window = max(_LEAST_WINDOW, math.ceil((len(addresses) + _SPARE_BATCHES) / self.senders))
        pem = certificate.pem if certificate else b""
        relay = Relay(tuple(addresses.values()), secrets.token_hex(32), pem, window)
        await asyncio.wait(
            [
                link.call(Operations.open_relay, relay, position, self.senders)
                for position, link in enumerate(addresses)
            ]
        )
        return relay
