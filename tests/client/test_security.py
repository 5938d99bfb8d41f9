"""Both clients' tokens and certificates, against the real gRPC server."""

import pickle

import pytest

from rollout_client import (
    InvalidRequestError,
    PermissionDeniedError,
    RolloutClient,
    Tls,
    UnauthenticatedError,
    UnavailableError,
)
from rollout_grpc.server import tls as server_tls
from rollout_grpc.server.access import Access
from tests.support.certificates import make_certificates
from tests.support.scripted import INFO


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


def test_a_token_comes_from_the_argument_or_else_the_environment(
    idle_scripted, connect, monkeypatch
):
    address = idle_scripted.start(access=Access("reader", "writer")).address
    with pytest.raises(UnauthenticatedError, match="ROLLOUT_TOKEN"):
        connect(address).wait_until_ready()
    monkeypatch.setenv("ROLLOUT_TOKEN", "reader\n")
    assert connect(address).info() == INFO
    with pytest.raises(PermissionDeniedError, match="ROLLOUT_WRITE_TOKEN"):
        connect(address).abort_all()
    monkeypatch.setenv("ROLLOUT_WRITE_TOKEN", "writer")
    assert connect(address).abort_all() == 0
    for token in ("stale", ""):
        with pytest.raises(UnauthenticatedError):
            connect(address, token=token).info()


@pytest.mark.parametrize("token", ["sécret", "se\ncret", "secret" * 1000, b"secret"])
def test_a_token_that_cannot_be_sent_is_refused_unquoted(token):
    with pytest.raises(InvalidRequestError, match="token") as caught:
        RolloutClient("127.0.0.1:1", token=token)
    assert "cret" not in str(caught.value)


def test_tls_checks_the_server(idle_scripted, connect, files, monkeypatch):
    address = idle_scripted.start(tls=server_tls.Tls(files.server, files.server_key)).address
    assert connect(address, tls=Tls(ca=files.ca)).info() == INFO
    for target, tls in (
        (f"grpcs://{address}", None),
        (address, Tls(ca=files.other_ca)),
        (f"localhost:{idle_scripted.endpoint.port}", Tls(ca=files.ca)),
    ):
        with pytest.raises(InvalidRequestError, match=r"not trusted.*ROLLOUT_TLS_CA"):
            connect(target, tls=tls).wait_until_ready()
    monkeypatch.setenv("ROLLOUT_TLS_CA", files.ca)
    assert connect(address).info() == connect(f"https://{address}/").info() == INFO
    with pytest.raises(UnavailableError, match="grpcs://"):
        connect(address, tls=False, retries=0).info()


def test_mutual_tls_checks_the_client(idle_scripted, connect, files, monkeypatch, tmp_path):
    tls = server_tls.Tls(files.server, files.server_key, files.ca)
    address = idle_scripted.start(tls=tls).address
    stranger = make_certificates(tmp_path)
    for own in ({}, {"certificate": stranger.client, "key": stranger.client_key}):
        with pytest.raises(UnavailableError, match="client certificate"):
            connect(address, tls=Tls(ca=files.ca, **own), retries=0).info()
    for name, path in (("CA", files.ca), ("CERT", files.client), ("KEY", files.client_key)):
        monkeypatch.setenv(f"ROLLOUT_TLS_{name}", path)
    assert connect(address).info() == INFO


def test_tls_to_a_plain_server_says_so(scripted, connect):
    with pytest.raises(InvalidRequestError, match="does not speak TLS"):
        connect(f"grpcs://{scripted.address}").wait_until_ready()


def test_a_pickled_client_keeps_its_token_and_certificates(idle_scripted, files):
    tls = server_tls.Tls(files.server, files.server_key)
    idle_scripted.start(access=Access("secret"), tls=tls)
    client = RolloutClient(idle_scripted.address, token="secret", tls=Tls(ca=files.ca))
    with pickle.loads(pickle.dumps(client)) as copy:
        assert copy.info() == INFO
    assert "secret" not in repr(client)


def test_settings_that_cannot_work_are_refused_at_once(files):
    for address, tls, named in (
        ("127.0.0.1:1", Tls(ca=files.ca + "x"), "No such file"),
        ("127.0.0.1:1", Tls(ca=files.client_key), "authority"),
        ("127.0.0.1:1", Tls(certificate=files.client), "go together"),
        ("127.0.0.1:1", Tls(certificate=files.client, key=files.server_key), "server.key"),
        ("127.0.0.1:1", files.ca, "True, False or a Tls"),
        ("grpcs://127.0.0.1:1", False, "asks for TLS"),
        (f"unix:{files.ca}.sock", True, "Unix socket"),
    ):
        with pytest.raises(InvalidRequestError, match=named):
            RolloutClient(address, tls=tls)
