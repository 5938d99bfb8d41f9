import http.server
import socket
import threading

import pytest

from rollout_client import InvalidRequestError, RolloutClient
from rollout_client.address import parse_address


@pytest.fixture
def http_server():
    """An HTTP/1.1 server that answers 503, and counts its connections."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            server.connections += 1
            self.wfile.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
            while self.request.recv(4096):
                pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.connections = 0
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "form",
    ["localhost:{}", "grpc://127.0.0.1:{}", "http://localhost:{}/", " 127.0.0.1:{}\n"],
)
def test_the_forms_that_people_type_connect(scripted, connect, form):
    assert connect(form.format(scripted.endpoint.port)).info().model == "scripted"


def test_ipv6_connects(idle_scripted, connect):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6 loopback.")
    port = idle_scripted.start("[::1]").endpoint.port
    assert idle_scripted.address == f"[::1]:{port}"
    assert connect(idle_scripted.address).info().model == "scripted"


@pytest.mark.parametrize("scheme", ["unix:", "unix://"])
def test_a_unix_socket_connects(idle_scripted, connect, tmp_path_factory, scheme):
    path = tmp_path_factory.mktemp("s") / "é 5%41?#.sock"
    idle_scripted.start(f"unix:{path}")
    assert path.is_socket()
    assert connect(f"{scheme}{path}").info().model == "scripted"


def test_a_host_alone_means_the_default_port():
    assert parse_address("Box") == "box:50051"
    assert parse_address("http://[::1]") == "[::1]:50051"


@pytest.mark.parametrize(
    "text",
    ["", "50051", ":50051", "a:b", "a:70000", "a:0", "::1:5", "ftp://a:1", "a:1/v1", "unix:", 5],
)
def test_a_wrong_address_is_refused_with_the_right_form(text):
    with pytest.raises(InvalidRequestError, match="HOST:PORT") as error:
        RolloutClient(text)
    assert repr(text) in str(error.value)


def test_an_http_port_is_named_as_such(http_server, connect):
    client = connect(f"127.0.0.1:{http_server.server_port}")
    for call in (client.info, client.wait_until_ready):
        with pytest.raises(InvalidRequestError, match="HTTP port"):
            call()


def test_a_proxy_in_the_environment_is_not_used(scripted, http_server, connect, monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{http_server.server_port}")
    for name in ("no_proxy", "no_grpc_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert connect(scripted.address).info().model == "scripted"
    assert http_server.connections == 0
