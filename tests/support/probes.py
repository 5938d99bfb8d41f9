"""Looks at a server from outside."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.servers import wait_until


def open_channel(address):
    """With gRPC's default limits, as a stranger's client has."""
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def is_healthy(address):
    with open_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 20)
    return reply.status == reply.SERVING


def wait_for_load(client, sequences):
    def load():
        info = client.info()
        return info.running_sequences + info.waiting_sequences

    wait_until(lambda: load() == sequences, 60)
