"""The RPC that tells a sender where the replicas take an update's bytes."""

from dataclasses import asdict
from typing import Any
from urllib.parse import unquote

import grpc

from rollout_grpc.backend import Backend
from rollout_grpc.core.relay import RelayRequest
from rollout_grpc.v1 import rollout_pb2 as pb

_LOCAL_PEERS = ("unix:", "ipv4:127.", "ipv6:[::1]", "ipv6:[::ffff:127.")


class RelayMethods:
    _backend: Backend

    async def OpenRelay(
        self, request: pb.OpenRelayRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> pb.OpenRelayResponse:
        relays = self._backend.weights.relays
        has_tls = b"ssl" in context.auth_context().get("transport_security_type", ())
        wanted = RelayRequest(
            update_id=request.update_id,
            sender=request.sender,
            tls=has_tls or request.want_tls,
            shares_memory=request.has_shared_memory,
            on_loopback=unquote(context.peer()).startswith(_LOCAL_PEERS),
        )
        relay = await relays.open_relay(wanted) if relays else None
        return pb.OpenRelayResponse(**asdict(relay) if relay else {})
