import json

import pytest

from rollout_grpc.core.generation import Sample
from rollout_grpc.server.access import Access
from rollout_grpc.server.announcement import grpcurl_line
from rollout_grpc.server.grpc.dispatch import SERVICE
from tests.support.models import oracle_logprobs
from tests.support.programs import require_grpcurl, run


@pytest.fixture(autouse=True)
def _grpcurl():
    require_grpcurl()


def test_grpcurl_lists_describes_and_calls_the_service(server, model):
    def grpcurl(*words, request=None):
        data = ["-d", json.dumps(request)] if request else []
        return run(["grpcurl", "-plaintext", *data, server.address, *words])

    assert {SERVICE.full_name, "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    description = grpcurl("describe", SERVICE.full_name)
    assert all(f"rpc {method.name} " in description for method in SERVICE.methods)
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}

    request = {"prompt_token_ids": [5, 6, 7], "sampling": {"max_tokens": 4}}
    reply = json.loads(grpcurl(f"{SERVICE.full_name}/Generate", request=request))
    right = oracle_logprobs(model, [5, 6, 7], reply["token_ids"])
    assert reply["logprobs"] == pytest.approx(right, abs=2e-4)


def test_the_printed_line_works_as_pasted(server):
    reply = json.loads(run(server.wait_for(r"^Try: (.+)")[1]))
    assert len(reply["token_ids"]) == len(reply["logprobs"]) > 0


def test_the_line_for_a_unix_socket_works_as_pasted(idle_scripted, tmp_path_factory):
    idle_scripted.start(f"unix:{tmp_path_factory.mktemp('s')}/it's a $ocket")
    idle_scripted.backend.script = [[Sample(text="a time")]]
    assert json.loads(run(grpcurl_line(idle_scripted.endpoint, Access(), None))) == {
        "text": "a time"
    }
