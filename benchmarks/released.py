"""The source of the first release, which the present code is measured against."""

import subprocess
from pathlib import Path

COMMIT = "f749c98b9d6d2d4fccb0e715774f5703c26c2860"
ROOT = Path(__file__).parents[1]


def released_tree() -> Path:
    """A program that is run in this folder imports the release's server."""
    folder = ROOT / "out" / "released" / COMMIT
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", COMMIT, "rollout_grpc"], cwd=ROOT)
        folder.mkdir(parents=True)
        subprocess.run(["tar", "--extract"], input=archive, cwd=folder, check=True)
    return folder
