import json
from types import SimpleNamespace

import pytest

from rollout_client.cli.main import main


@pytest.fixture
def command_line(capsys, monkeypatch):
    """Gives a function that runs commands against the server at an address."""

    def at(address):
        monkeypatch.setenv("ROLLOUT_ADDRESS", address)

        def run(*words, status=0, lines=False):
            capsys.readouterr()
            got = main([str(word) for word in words])
            out, err = capsys.readouterr()
            assert got == status, err
            if lines:
                return out.splitlines()
            return json.loads(out) if "--json" in words else SimpleNamespace(out=out, err=err)

        return run

    return at
