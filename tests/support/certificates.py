"""An authority, and certificates that it signed for a server on loopback and for a client."""

from types import SimpleNamespace

import trustme


def make_certificates(folder):
    authority = trustme.CA()
    files = {"ca": authority.cert_pem, "other_ca": trustme.CA().cert_pem}
    for name, identity in (("server", "127.0.0.1"), ("client", "client.test")):
        issued = authority.issue_cert(identity)
        files |= {name: issued.cert_chain_pems[0], f"{name}_key": issued.private_key_pem}
    paths = {}
    for name, blob in files.items():
        paths[name] = str(
            folder / (name.replace("_key", ".key") if "_key" in name else f"{name}.pem")
        )
        blob.write_to_path(paths[name])
    return SimpleNamespace(**paths)
