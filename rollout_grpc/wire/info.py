"""`GetServerInfo` on the wire."""

from dataclasses import asdict, fields

from rollout_grpc.core.info import ServerInfo
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.dtypes import dtype_from_message, dtype_to_message


def info_to_message(info: ServerInfo) -> pb.GetServerInfoResponse:
    values = asdict(info)
    values["dtype"] = dtype_to_message(info.dtype)
    return pb.GetServerInfoResponse(**values)


def info_from_message(message: pb.GetServerInfoResponse) -> ServerInfo:
    values = {field.name: getattr(message, field.name) for field in fields(ServerInfo)}
    values["dtype"] = dtype_from_message(message.dtype)
    return ServerInfo(**values)
