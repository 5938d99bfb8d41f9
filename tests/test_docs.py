"""The examples in the README and the manual, on the tiny model and the tests' own server."""

import re
import shlex
import tomllib

import pytest

import rollout_client
from rollout_client import GenerateOptions
from rollout_client.address import DEFAULT_ADDRESS
from rollout_grpc.cluster import node
from rollout_grpc.engine.options import DEFAULT_MODEL
from rollout_grpc.serve import parse_arguments
from rollout_grpc.server.grpc.dispatch import SERVICE
from tests.support.pages import blocks
from tests.support.programs import ROOT, require_grpcurl, run

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# A page whose examples need more than the shared server names the tests that run them.
RUN_ELSEWHERE = {
    page: files
    for page, text in PAGES.items()
    if (files := re.findall(r"<!-- Run by (\S+) -->", text))
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in RUN_ELSEWHERE and blocks(PAGES[page], "python")]
)
def test_a_pages_python_runs_from_top_to_bottom(
    page, server, client, model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    script = "\n".join(blocks(PAGES[page], "python"))
    assert DEFAULT_ADDRESS in script, "Name the address, so that the test can put its own there."
    script = script.replace(DEFAULT_ADDRESS, server.address).replace(DEFAULT_MODEL, model_folder)
    version = client.info().policy_version
    try:
        exec(compile(script, page, "exec"), {"__name__": "__main__"})
    finally:
        if "optimizer.step" in script:
            client.push_weights(model_folder, policy_version=version)


@pytest.mark.parametrize(
    "line",
    sorted(
        {
            line
            for page in PAGES.keys() - RUN_ELSEWHERE.keys()
            for text in blocks(PAGES[page], "sh")
            for line in text.replace("\\\n", "").splitlines()
        }
    ),
)
def test_a_command_works(line, request):
    """Commands that install, train or never end have tests of their own; here they must parse."""
    match shlex.split(line, comments=True):
        case ["grpcurl", *_]:
            require_grpcurl()
            assert run(line.replace(DEFAULT_ADDRESS, request.getfixturevalue("server").address))
        case ["make", *arguments]:
            run(["make", "--dry-run", *arguments], cwd=ROOT)
        case ["python", "-m", "rollout_grpc.serve", *flags]:
            parse_arguments(flags)
        case ["python", "-m", "rollout_grpc.cluster.node", *flags]:
            node.parse_arguments(flags)
        case ["pip", "install", requirement]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert requirement in [
                ".",
                "./clients",
                *(f".[{x}]" for x in project["optional-dependencies"]),
            ]
        case _:
            pytest.fail("No test runs this command.")


@pytest.mark.parametrize("page", RUN_ELSEWHERE)
def test_the_tests_that_a_page_names_read_it(page):
    for file in RUN_ELSEWHERE[page]:
        assert page.removeprefix("docs/") in (ROOT / file).read_text()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", PAGES[page])
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert ((ROOT / page).parent / target).exists()


def test_the_api_page_leaves_nothing_out():
    flags = [f"--{name.replace('_', '-')}" for name in vars(parse_arguments([]))]
    errors = [name for name in rollout_client.__all__ if name.endswith("Error")]
    names = [*flags, *errors, *GenerateOptions.__annotations__, *SERVICE.methods_by_name]
    assert [name for name in names if f"`{name}`" not in PAGES["docs/api.md"]] == []
