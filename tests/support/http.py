"""A server process with its HTTP port open, and clients of both its APIs."""

import contextlib
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx

from rollout_client import RolloutClient
from tests.support.servers import Server, running_server, wait_until


@dataclass
class Served:
    server: Server
    url: str
    http: httpx.Client
    grpc: RolloutClient

    def post(self, path, **body):
        """The JSON of a reply that must be a success."""
        reply = self.http.post(path, json=body or None)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def wait_for_load(self, sequences):
        def load():
            info = self.grpc.info()
            return info.running_sequences + info.waiting_sequences

        wait_until(lambda: load() == sequences)


def http_client(url="", **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=60, **{"verify": False} | options)


def raw_request(url, path, body=b"", *, headers=(), receive_buffer=None):
    """A socket on which a POST has been sent, and nothing has been read."""
    connection = socket.socket()
    connection.settimeout(60)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", urlsplit(url).port))
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", "Content-Type: application/json"]
    lines += headers or [f"Content-Length: {len(body)}"]
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
    return connection


@contextlib.contextmanager
def http_server(folder, *flags, **options):
    with running_server(folder, "--http-port", "0", *flags, **options) as server:
        url = server.wait_for(r"^HTTP on (\S+)")[1]
        with http_client(url) as http, RolloutClient(server.address, timeout=60) as grpc:
            yield Served(server, url, http, grpc)
