"""The sockets of an HTTP port."""

import errno
import socket
import ssl
from dataclasses import dataclass, replace
from typing import Self

from rollout_grpc.core.errors import StartupError
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.tls import Tls


@dataclass(frozen=True, slots=True)
class Listener:
    url: str
    sockets: list[socket.socket]
    ssl: ssl.SSLContext | None

    @classmethod
    def open(cls, endpoint: Endpoint, tls: Tls | None, flag: str) -> Self:
        """Binds every address of the host to one port. `flag` is the one that chose the port."""
        context = _context(tls) if tls else None
        sockets: list[socket.socket] = []
        try:
            _bind(endpoint, sockets)
        except OSError as error:
            for bound in sockets:
                bound.close()
            reason = (error.strerror or str(error)).partition(" (while")[0]
            raise StartupError(
                f"Cannot listen on {endpoint}: {reason}. "
                f"Choose another {flag} (0 takes a free port)."
            ) from None
        endpoint = replace(endpoint, port=sockets[0].getsockname()[1])
        return cls(f"{'https' if tls else 'http'}://{endpoint}", sockets, context)


def _bind(endpoint: Endpoint, sockets: list[socket.socket]) -> None:
    port = endpoint.port
    found = socket.getaddrinfo(endpoint.host, port, type=socket.SOCK_STREAM)
    for family, (host, _, *scope) in {(family, address): 0 for family, *_, address in found}:
        try:
            bound = socket.create_server(
                (host, port, *scope), family=family, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            # "localhost" may name ::1 on a machine without IPv6.
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
        else:
            # Connections inherit it. Without it, a reply waits 40 ms behind its own headers.
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sockets.append(bound)
            port = bound.getsockname()[1]
    if not sockets:
        raise OSError(errno.EADDRNOTAVAIL, "It is not an address of this machine")


def _context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(tls.certificate, tls.key, password="")
        if tls.client_ca:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise StartupError(f"Cannot use the TLS files for HTTP: {error}.") from None
    return context
