"""The examples of the page on HTTP."""

import re
import shlex

from rollout_grpc.serve import parse_arguments
from tests.support.pages import blocks
from tests.support.programs import ROOT

PAGE = (ROOT / "docs/http.md").read_text()


def test_the_example_runs(served, capsys):
    (flags,) = re.findall(r"^python -m rollout_grpc.serve (.*)", PAGE, re.MULTILINE)
    port = parse_arguments(shlex.split(flags)).http_port
    script = "\n".join(blocks(PAGE, "python"))
    assert f"http://127.0.0.1:{port}/" in script
    exec(script.replace(f"http://127.0.0.1:{port}", served.url), {})
    printed = capsys.readouterr().out
    assert len(re.findall(r" \[[\d, ]+\] 0\n", printed)) == 2
    assert printed.endswith((" max_tokens\n", " end_turn\n"))


def test_every_route_is_on_the_page(served):
    paths = served.http.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
    assert [route for route in routes if f"`{route}`" not in PAGE] == []


def test_the_page_for_vllms_users_names_what_differs_over_http():
    differences = (ROOT / "docs/from-vllm.md").read_text().partition("## What behaves")[2]
    assert "`/abort_requests`" in differences
    assert "Prompt logprobs" in differences
