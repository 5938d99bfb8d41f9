"""The forms in which people write a server's address."""

import os
from urllib.parse import urlsplit

from rollout_grpc.core.errors import InvalidRequestError

DEFAULT_PORT = 50051
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
TLS_PREFIX = "grpcs://"


def parse_address(text: str) -> str:
    """Returns `host:port`, `grpcs://host:port` or `unix:/path`."""
    if not isinstance(text, str):
        raise _refusal(text, "is not a string")
    address = text.strip()
    if address.startswith("unix:"):
        path = address.removeprefix("unix:").removeprefix("//")
        if not path:
            raise _refusal(text, "has no path")
        return f"unix:{os.path.abspath(os.path.expanduser(path))}"

    try:
        url = urlsplit(address if "://" in address else f"grpc://{address}")
        host, port = url.hostname, url.port
    except ValueError:
        raise _refusal(text, "has a malformed host or port") from None
    if url.username is not None:
        raise InvalidRequestError("The address holds a user name or password. Give HOST:PORT.")
    if url.scheme not in ("grpc", "http", "grpcs", "https"):
        raise _refusal(text, f"asks for {url.scheme}, but the server speaks gRPC")
    if url.path.strip("/") or url.query or url.fragment:
        raise _refusal(text, "has a path")
    if not host or host.isdigit() or " " in host:
        raise _refusal(text, "names no host")
    if port == 0:
        raise _refusal(text, "has port 0, not the port that the server printed")
    prefix = TLS_PREFIX if url.scheme in ("grpcs", "https") else ""
    return f"{prefix}{f'[{host}]' if ':' in host else host}:{port or DEFAULT_PORT}"


def _refusal(text: object, fault: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The address {text!r} {fault}. Give HOST:PORT, such as {DEFAULT_ADDRESS}, or unix:/path."
    )
