"""The certificate with which replicas speak TLS.

The operator's own names the router, and its key is on the router's machine alone. So the router
makes another, and gives it to each sender over the connection that the sender already trusts.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from rollout_grpc.wire.relay import CERTIFIED_NAME


@dataclass(frozen=True, slots=True)
class Certificate:
    pem: bytes
    key: bytes = field(repr=False)

    @classmethod
    def make(cls) -> Self:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, CERTIFIED_NAME)])
        # It ends with the server, so no machine's clock need matter.
        dates = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
        signed = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(CERTIFIED_NAME)]), False)
            .sign(key, hashes.SHA256())
        )
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return cls(signed.public_bytes(pem), key.private_bytes(pem, *plain))
