"""The certificate files with which the API servers speak TLS."""

import os
import ssl
from dataclasses import dataclass
from typing import Self

from rollout_grpc.core.errors import StartupError


@dataclass(frozen=True, slots=True)
class Tls:
    """Paths of PEM files. With `client_ca`, a caller must show a certificate that it has signed."""

    certificate: str
    key: str
    client_ca: str | None = None

    @classmethod
    def from_flags(
        cls, certificate: str | None, key: str | None, client_ca: str | None
    ) -> Self | None:
        if certificate is None and key is None and client_ca is None:
            return None
        if certificate is None or key is None:
            raise StartupError("TLS needs both --tls-cert and --tls-key.")
        expand = os.path.expanduser
        tls = cls(expand(certificate), expand(key), client_ca and expand(client_ca))
        tls._check()
        return tls

    def _check(self) -> None:
        """gRPC would only report that it cannot listen."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise StartupError(
                f"Cannot use --tls-cert {self.certificate!r} with --tls-key {self.key!r}: "
                f"{error.strerror}. Give a PEM certificate, and its PEM key with no password."
            ) from None
        try:
            if self.client_ca is not None:
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            raise StartupError(
                f"Cannot use --tls-client-ca {self.client_ca!r}: {error.strerror}. "
                "Give a file of PEM certificates."
            ) from None
