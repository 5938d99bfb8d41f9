"""Tokens and TLS on real server processes."""

import json
import re

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from rollout_client import PermissionDeniedError, RolloutClient, Tls, UnauthenticatedError
from rollout_client.address import DEFAULT_ADDRESS
from rollout_grpc.core.errors import StartupError
from rollout_grpc.server import tls as server_tls
from rollout_grpc.server.access import Access
from rollout_grpc.server.announcement import announcement
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc.dispatch import SERVICE
from tests.support.certificates import make_certificates
from tests.support.pages import blocks
from tests.support.probes import open_channel
from tests.support.programs import ROOT, require_grpcurl, run
from tests.support.servers import running_server

READ, WRITE, WRONG = "s3cret-to-read", "s3cret-to-write", "s3cret-to-writ"
READING = {"Generate", "ScoreTopK", "GetServerInfo", "ServerReflectionInfo"}
READING |= {"OpenEpisode", "CloseEpisode"}
UNKNOWN, WEAK = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def refusal(channel, path, token):
    """Sends an empty request, and returns the status if it is about access."""
    call = channel.stream_stream(path)(iter([b""]), timeout=60, metadata=bearer(token))
    try:
        next(call, None)
    except grpc.RpcError as error:
        code, reason = error.code(), error.details()
    else:
        code, reason = None, ""
    call.cancel()
    assert "s3cret" not in reason
    return code if code in (UNKNOWN, WEAK) else None


def offered_methods(channel):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    (reply,) = stub.ServerReflectionInfo(iter([request]), 60, bearer(READ))
    for service in reply.list_services_response.service:
        yield from descriptor_pool.Default().FindServiceByName(service.name).methods


def test_every_rpc_but_health_refuses_a_missing_wrong_or_weak_token(model_folder):
    tokens = {"ROLLOUT_TOKEN": READ, "ROLLOUT_WRITE_TOKEN": WRITE}
    with (
        running_server(model_folder, env=tokens) as server,
        open_channel(server.address) as channel,
    ):
        methods = list(offered_methods(channel))
        assert set(SERVICE.methods) < set(methods)
        for method in methods:
            service = method.containing_service.full_name
            path = f"/{service}/{method.name}"
            got = [refusal(channel, path, token) for token in (None, WRONG, READ, WRITE)]
            if service == "grpc.health.v1.Health":
                assert got == [None] * 4, path
            else:
                assert got == [UNKNOWN, UNKNOWN, None if method.name in READING else WEAK, None], (
                    path
                )
        assert refusal(channel, f"/{SERVICE.full_name}/NotYetWritten", READ) is WEAK


def test_the_manuals_mutual_tls_carries_an_update_and_the_printed_line(
    model_folder, model, tmp_path, monkeypatch
):
    page, files = (ROOT / "docs/access.md").read_text(), make_certificates(tmp_path)
    flags = re.search(r"^python -m rollout_grpc.serve --host \S+ (.+)", page, re.M)[1].split()
    script = blocks(page, "python")[0]
    tls = Tls(ca=files.ca, certificate=files.client, key=files.client_key)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLOUT_TOKEN", READ)
    with running_server(model_folder, *flags, env={"ROLLOUT_WRITE_TOKEN": WRITE}) as server:
        assert server.address.startswith("grpcs://")
        exec(script.replace(f"grpcs://{DEFAULT_ADDRESS}", server.address), {})
        for token, kind in ((WRONG, UnauthenticatedError), (READ, PermissionDeniedError)):
            with RolloutClient(server.address, token=token, tls=tls) as client, pytest.raises(kind):
                client.push_weights(model)
        with RolloutClient(server.address, token=WRITE, tls=tls) as client:
            assert client.push_weights(model).policy_version == client.verify_weights(model) == 1
        assert "s3cret" not in server.output

        require_grpcurl()
        names = {"CA": files.ca, "CERT": files.client, "KEY": files.client_key}
        env = {f"ROLLOUT_TLS_{name}": path for name, path in names.items()}
        reply = json.loads(run(server.wait_for(r"^Try: (.+)")[1], env=env))
        assert set(reply["policy_versions"]) == {"1"}


@pytest.mark.parametrize("only", ["read_token", "write_token"])
@pytest.mark.parametrize("write", [False, True])
def test_a_single_token_guards_everything(only, write):
    access = Access(**{only: f"{READ}\n"})
    for header in (f"Bearer {READ}", f"bearer  {READ} "):
        access.check(header, write=write)
    for header in (None, "", "Bearer", "Bearer ", READ, f"Basic {READ}", "Bearer é\ud800"):
        with pytest.raises(UnauthenticatedError):
            access.check(header, write=write)


@pytest.mark.parametrize("token", ["", " ", "s3crét", "s3cret" * 1000])
def test_a_token_that_nobody_could_send_stops_the_start(token):
    with pytest.raises(StartupError, match="ROLLOUT_WRITE_TOKEN") as caught:
        Access(READ, token)
    assert "s3cr" not in str(caught.value)


def test_refusals_are_counted(idle_scripted):
    with open_channel(idle_scripted.start(access=Access(READ, WRITE)).address) as channel:
        for token in (None, WRONG, READ):
            refusal(channel, f"/{SERVICE.full_name}/Abort", token)
    assert idle_scripted.errors == {"UNAUTHENTICATED": 2, "PERMISSION_DENIED": 1}


def test_an_exposed_server_warns_of_what_it_lacks():
    exposed, tls = Endpoint("0.0.0.0", 1), server_tls.Tls("certificate", "key")
    assert "replace its weights" in announcement(exposed, Access(), tls)
    assert "unencrypted" in announcement(exposed, Access(READ), None)
    assert "Warning" not in announcement(exposed, Access(READ), tls)
    assert "Warning" not in announcement(Endpoint("127.0.0.1", 1), Access(), None)
