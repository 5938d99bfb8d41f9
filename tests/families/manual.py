"""Runs the examples of a page that needs another kind of model than the shared server's."""

import re
import shlex

from rollout_client.address import DEFAULT_ADDRESS
from rollout_grpc.serve import parse_arguments
from tests.support.pages import blocks
from tests.support.programs import ROOT
from tests.support.servers import running_server


def run_page(page, folder):
    """Returns the names that its Python leaves behind."""
    text = (ROOT / "docs" / page).read_text()
    for flags in re.findall(r"^python -m rollout_grpc.serve (.*)", text, re.MULTILINE):
        parse_arguments(shlex.split(flags))
    script = "\n".join(blocks(text, "python"))
    assert DEFAULT_ADDRESS in script
    names = {}
    with running_server(folder) as server:
        exec(compile(script.replace(DEFAULT_ADDRESS, server.address), page, "exec"), names)
    return names
