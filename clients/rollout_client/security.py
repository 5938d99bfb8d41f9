"""A client's token and certificates, from its arguments or else from the environment."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from rollout_client.address import TLS_PREFIX
from rollout_grpc.core import credentials
from rollout_grpc.core.errors import InvalidRequestError

_Path = str | os.PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    """How a client speaks TLS. The paths name PEM files."""

    ca: _Path | None = None
    """The authority that signed the server's certificate. Default: the public ones."""
    certificate: _Path | None = None
    """The client's own certificate, for a server that asks for one."""
    key: _Path | None = None


def choose_token(token: str | None) -> str:
    """Empty for none. The write token comes first, because it may do everything."""
    name = "token"
    if token is None:
        name = credentials.WRITE_TOKEN_VARIABLE
        if not os.environ.get(name, "").strip():
            name = credentials.READ_TOKEN_VARIABLE
        token = os.environ.get(name, "")
    if not isinstance(token, str):
        raise InvalidRequestError(f"token must be a string, not a {type(token).__name__}.")
    if fault := credentials.token_fault(token.strip()):
        raise InvalidRequestError(f"{name} {fault}.")
    return token.strip()


def choose_tls(tls: Tls | bool | None, address: str) -> Tls | None:
    """None for plain text. The paths become absolute, so that they hold in another process."""
    if not isinstance(tls, Tls | bool | None):
        raise InvalidRequestError(f"tls must be True, False or a Tls, not {tls!r:.60}.")
    if tls is False and address.startswith(TLS_PREFIX):
        raise InvalidRequestError(f"The address {address} asks for TLS, but tls is False.")
    if tls and address.startswith("unix:"):
        raise InvalidRequestError(f"TLS is for TCP, and {address} is a Unix socket.")
    if tls is False or address.startswith("unix:"):
        return None
    if not isinstance(tls, Tls):
        found = Tls(
            ca=os.environ.get(credentials.CA_VARIABLE) or None,
            certificate=os.environ.get(credentials.CERTIFICATE_VARIABLE) or None,
            key=os.environ.get(credentials.KEY_VARIABLE) or None,
        )
        if not tls and found == Tls() and not address.startswith(TLS_PREFIX):
            return None
        tls = found
    tls = Tls(ca=_absolute(tls.ca), certificate=_absolute(tls.certificate), key=_absolute(tls.key))
    _check_files(tls)
    return tls


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    paths = (tls.ca, tls.key, tls.certificate)
    ca, key, certificate = (None if path is None else Path(path).read_bytes() for path in paths)
    return grpc.ssl_channel_credentials(ca, key, certificate)


def _absolute(path: _Path | None) -> str | None:
    return None if path is None else os.path.abspath(os.path.expanduser(path))


def _check_files(tls: Tls) -> None:
    """gRPC would only report that it cannot connect."""
    if (tls.certificate is None) != (tls.key is None):
        raise InvalidRequestError(
            "A client certificate and its key go together. Give both, in a Tls or as "
            f"{credentials.CERTIFICATE_VARIABLE} and {credentials.KEY_VARIABLE}."
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        files = f"the authority {tls.ca!r}"
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
        files = f"the certificate {tls.certificate!r} with the key {tls.key!r}"
        if tls.certificate is not None:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as error:
        raise InvalidRequestError(
            f"Cannot use {files}: {error.strerror}. Give PEM files with no password."
        ) from None
