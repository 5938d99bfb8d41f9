import asyncio
import os
import sys
from pathlib import Path

import pytest

from rollout_grpc.cluster.replicas import node

# Ray reads these when it is imported.
os.environ.update(node.QUIET | node.new_credentials())
os.environ.update(WANDB_MODE="disabled", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
# For `models`. verl brings a package of its own that is named `tests`.
sys.path.append(str(Path(__file__).parents[2] / "support"))
# Ray's workers import `parts`.
paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(scope="module")
def cluster(request):
    """A Ray that counts the module's GPUS, whatever the machine has."""
    import ray

    local = node.LocalNode(32, {"RAY_OVERRIDE_RESOURCES": f'{{"GPU": {request.module.GPUS}}}'})
    try:
        ray.init(local.wait_for_address())
        yield
    finally:
        ray.shutdown()
        local.stop()


@pytest.fixture(scope="module")
def run():
    """Runs a coroutine, on one loop for the whole module."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from models import save_checkpoint, tiny_model

    return save_checkpoint(tiny_model(), tmp_path_factory.mktemp("model"))
