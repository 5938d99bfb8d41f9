"""Who gets through the HTTP API and the metrics port."""

import re
import ssl
from collections import Counter

import httpx
import pytest
import trustme

from rollout_client import InvalidRequestError, RolloutClient
from rollout_grpc.server.access import Access
from rollout_grpc.server.http.admission import Admission
from rollout_grpc.server.metrics import Metrics
from tests.support.http import http_client, raw_request
from tests.support.servers import running_server

READ, WRITE = "read-5f2a", "write-91c7"
SAMPLING = {
    *("/v1/completions", "/v1/chat/completions", "/inference/v1/generate"),
    *("/v1/responses", "/v1/messages"),
}
DESCRIBING = {
    *("/metrics", "/openapi.json", "/version", "/server_info", "/v1/models", "/v1/models/x"),
    *("/is_sleeping", "/is_paused", "/tokenize", "/detokenize", "/tokenizer_info"),
    *("/v1/responses/input_tokens", "/v1/messages/count_tokens"),
}


def every_route():
    from rollout_grpc.server.http.app import make_app

    app = make_app(Admission(Access()), Metrics({"grpc": Counter()}, float), None)
    return [
        (method, re.sub(r"\{.*\}", "x", route.path))
        for route in app.routes
        if route.include_in_schema
        for method in route.methods
    ]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def guarded(chat_folder, authority, tmp_path_factory):
    """A server with both tokens and mutual TLS."""
    folder, own = tmp_path_factory.mktemp("tls"), authority.issue_cert("127.0.0.1")
    flags = ["--http-port", "0", "--metrics-port", "0", "--portable"]
    flags += ["--served-model-name", "policy", "second"]
    files = {"cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    for name, pem in (files | {"client-ca": authority.cert_pem}).items():
        pem.write_to_path(folder / name)
        flags += [f"--tls-{name}", folder / name]
    env = {"ROLLOUT_TOKEN": READ, "ROLLOUT_WRITE_TOKEN": WRITE}
    with running_server(chat_folder, *flags, env=env) as server:
        server.urls = re.findall(r"^(?:HTTP|Metrics) on (https://[^/\s]+)", server.output, re.M)
        assert len(server.urls) == 2
        yield server


def context(authority, signer):
    result = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(result)
    if signer:
        signer.issue_cert("trainer").configure_cert(result)
    return result


@pytest.fixture(scope="module")
def http(guarded, authority):
    with http_client(guarded.urls[0], verify=context(authority, authority)) as client:
        yield client


def test_every_route_refuses_a_missing_wrong_or_weak_token(http, guarded):
    routes = every_route()
    assert {path for _, path in routes} > SAMPLING | DESCRIBING
    for method, path in routes:
        tokens = {}, bearer("wrong"), bearer(READ), bearer(WRITE)
        missing, wrong, weak, strong = (http.request(method, path, headers=h) for h in tokens)
        if path == "/health":
            assert (missing.status_code, missing.content) == (200, b"")
            continue
        assert (missing.status_code, wrong.status_code) == (401, 401), path
        assert missing.headers["www-authenticate"] == "Bearer"
        assert wrong.json()["error"]["type"] == "authentication_error"
        assert (weak.status_code == 403) == (path not in SAMPLING | DESCRIBING), path
        assert strong.status_code in (200, 400, 404), path
    assert http.get("/no/such/route").status_code == 401
    assert READ not in guarded.output
    assert WRITE not in guarded.output


def test_the_read_token_samples_under_any_host_name(http):
    headers = bearer(READ) | {"Host": "rollout.internal"}
    assert http.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code == 200


def test_the_model_goes_by_its_served_names(http, chat_folder):
    def complete(model):
        body = {"model": model, "prompt": "a", "max_tokens": 1}
        return http.post("/v1/completions", json=body, headers=bearer(READ)).json()

    cards = http.get("/v1/models", headers=bearer(READ)).json()["data"]
    assert [card["id"] for card in cards] == ["policy", "second"]
    names = [complete(model)["model"] for model in ("", "second", chat_folder)]
    assert names == ["policy", "second", chat_folder]
    assert "Served: policy" in complete("third")["error"]["message"].replace("'", "")


def test_a_token_may_come_as_anthropics_clients_send_it(http):
    def statuses(headers):
        return [http.request(*r, headers=headers).status_code for r in routes]

    routes = ("GET", "/v1/models"), ("POST", "/resume")
    assert statuses({"x-api-key": "wrong"}) == [401, 401]
    assert statuses({"x-api-key": READ} | bearer("for a proxy")) == [200, 403]
    assert statuses({"x-api-key": "for a proxy"} | bearer(WRITE)) == [200, 200]


def test_the_metrics_port_wants_the_token_too(http, guarded):
    url = guarded.urls[1]
    assert http.get(f"{url}/health").status_code == 200
    tokens = {}, bearer("wrong"), bearer(READ)
    assert [http.get(f"{url}/metrics", headers=h).status_code for h in tokens] == [401, 401, 200]
    assert http.post(f"{url}/pause", headers=bearer(WRITE)).status_code == 404


def test_only_a_certificate_from_the_authority_connects(guarded, authority):
    for url in guarded.urls:
        for signer in (None, trustme.CA()):
            client = http_client(url, verify=context(authority, signer))
            with client, pytest.raises(httpx.TransportError):
                client.get("/health")
        with (
            http_client(url.replace("https", "http")) as plain,
            pytest.raises(httpx.TransportError),
        ):
            plain.get("/health")
    assert "Traceback" not in guarded.output


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "page.example:8000"},
        {"Host": "localhost.page.example"},
        {"Host": "127.0.0.1.page.example"},
    ],
)
def test_a_web_page_reaches_no_route(served, headers):
    for method, path in [*every_route(), ("OPTIONS", "/v1/completions")]:
        reply = served.http.request(method, path, headers=headers)
        assert reply.status_code == (200 if path == "/health" else 403), path
        assert "access-control-allow-origin" not in reply.headers
    assert not served.grpc.info().paused


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", None])
def test_a_body_that_a_form_could_send_is_refused(served, kind):
    headers = {"Content-Type": kind} if kind else {}
    reply = served.http.post("/v1/completions", content=b'{"prompt": "a"}', headers=headers)
    assert reply.status_code == 415


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "LOCALHOST:1"},
        {"Host": "[::1]:8000"},
        {"Host": "rollout.example:80"},
        {"Sec-Fetch-Site": "none"},
        {"Sec-Fetch-Mode": "cors"},
    ],
)
def test_the_operators_own_names_address_bar_and_node_get_through(served, headers):
    assert served.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize("header", ["Content-Length: 1000000", "Transfer-Encoding: chunked"])
def test_the_open_route_waits_for_no_body(served, header):
    with raw_request(served.url, "/health", headers=[header]) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_the_grpc_client_is_told_that_this_is_the_http_port(served):
    with RolloutClient(served.url) as client, pytest.raises(InvalidRequestError, match="HTTP port"):
        client.info()
