"""An authority, and certificates that it signed for a server on loopback and for a client."""

from types import SimpleNamespace

import trustme


def make_certificates(folder):
    authority = trustme.CA()
    files = {"ca": authority.cert_pem, "other_ca": trustme.CA().cert_pem}
    for name, identity in (("server", "127.0.0.1"), ("client", "client.test")):
        issued = authority.issue_cert(identity)
        files |= {name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return SimpleNamespace(**{name: str(folder / name) for name in files})
