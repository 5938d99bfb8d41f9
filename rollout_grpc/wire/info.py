"""`GetServerInfo` on the wire."""

from dataclasses import asdict, fields
from typing import Any

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.info import AdapterInfo, Counters, ReplicaInfo, ServerInfo, UpdateTotals
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.dtypes import dtype_from_message, dtype_to_message


def info_to_message(info: ServerInfo) -> pb.GetServerInfoResponse:
    values = asdict(info)
    values["dtype"] = dtype_to_message(info.dtype)
    return pb.GetServerInfoResponse(**values)


def info_from_message(message: pb.GetServerInfoResponse) -> ServerInfo:
    values = _values(ServerInfo, message)
    values["dtype"] = dtype_from_message(message.dtype)
    values["sleep_level"] = SleepLevel(message.sleep_level)
    values["adapters"] = tuple(AdapterInfo(**_values(AdapterInfo, a)) for a in message.adapters)
    values["updates"] = UpdateTotals(**_values(UpdateTotals, message.updates))
    values["replicas"] = tuple(ReplicaInfo(**_values(ReplicaInfo, r)) for r in message.replicas)
    return ServerInfo(**values)


def _values(kind: type, message: Any) -> dict[str, Any]:
    values = {field.name: getattr(message, field.name) for field in fields(kind)}
    if "counters" in values:
        counters = _values(Counters, message.counters)
        counters["first_token_counts"] = tuple(counters["first_token_counts"])
        values["counters"] = Counters(**counters)
    return values
