"""Where the server listens."""

import contextlib
import errno
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollout_grpc.core.errors import StartupError


@dataclass(frozen=True, slots=True)
class Endpoint:
    """`host` is a name, an IP address or `unix:/path`. Port 0 asks for any free port."""

    host: str
    port: int

    @classmethod
    def parse(cls, host: str, port: int) -> "Endpoint":
        host = host.strip()
        if host.startswith("unix:"):
            path = os.path.expanduser(host.removeprefix("unix:").removeprefix("//"))
            return cls(f"unix:{os.path.abspath(path)}", 0)
        return cls(host.removeprefix("[").removesuffix("]"), port)

    def __str__(self) -> str:
        if self.socket_path:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def socket_path(self) -> str | None:
        return self.host.removeprefix("unix:") if self.host.startswith("unix:") else None

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        with self._explaining_failure():
            return bool(self.socket_path) or all(
                ipaddress.ip_address(address[0]).is_loopback for _, address in self._resolve()
            )

    def check_free(self) -> None:
        """gRPC would take over a live Unix socket, and settle for one of a name's addresses."""
        with self._explaining_failure():
            if self.socket_path:
                _check_socket_path(self.socket_path)
            else:
                self._check_port()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            way_out = "--host" if self.socket_path else "--host or --port (0 takes a free port)"
            raise StartupError(
                f"Cannot listen on {self}: {reason}. Choose another {way_out}."
            ) from None

    def _resolve(self) -> list[tuple[socket.AddressFamily, tuple[Any, ...]]]:
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return [(family, address) for family, *_, address in found]

    def _check_port(self) -> None:
        addresses = self._resolve()
        missing = []
        for family, address in addresses:
            try:
                socket.create_server(address, family=family).close()
            except OSError as error:
                failure = OSError(error.errno, os.strerror(error.errno or 0))
                # "localhost" may name ::1 on a machine without IPv6.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise failure from None
                missing.append(failure)
        if len(missing) == len(addresses):
            raise missing[0]


def _check_socket_path(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if not os.path.lexists(path):
            probe.bind(path)
            os.unlink(path)
        elif not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError(errno.EEXIST, "It exists, and is not a socket")
        elif probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
