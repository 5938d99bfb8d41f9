"""Has the server read weights from its own disk."""

import os

from rollout_client.weights.options import InFlightName, check_switches, in_flight_mode
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.weights import AdapterSpec, InFlight, Manifest
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.weights import in_flight_to_message


def load_message(
    path: str | os.PathLike[str],
    *,
    adapter: str | None = None,
    policy_version: int | None = None,
    in_flight: InFlight | InFlightName = InFlight.KEEP,
    partial: bool = False,
) -> pb.LoadWeightsRequest:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.isprintable():
        raise InvalidRequestError(f"path must be a folder's name, not {text!r:.160}.", "path")
    check_switches(partial=partial)
    manifest = Manifest(
        policy_version=policy_version,
        in_flight=in_flight_mode(in_flight),
        partial=partial,
        adapter=AdapterSpec(adapter, 1.0) if adapter else None,
    )
    return pb.LoadWeightsRequest(
        path=text,
        adapter=adapter or "",
        policy_version=policy_version,
        partial=partial,
        in_flight=in_flight_to_message(manifest.in_flight),
    )
