"""Programs beside Python that tests drive."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATH = f"{os.environ['PATH']}{os.pathsep}{ROOT / '.tools/bin'}"


def run(command, *, env=None, **options):
    """Returns the standard output of a command that must succeed. A string goes to the shell."""
    result = subprocess.run(
        command,
        shell=isinstance(command, str),
        env=os.environ | {"PATH": PATH} | (env or {}),
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def require_grpcurl():
    if not shutil.which("grpcurl", path=PATH):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("grpcurl is not installed. Run 'make grpcurl', or put it on the PATH.")
