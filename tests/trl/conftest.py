"""A new interpreter takes over ten seconds to import TRL, so most tests fork their processes."""

import multiprocessing
from multiprocessing import context, forkserver

import pytest

from tests.support.trainers import address, own_servers  # noqa: F401


@pytest.fixture(scope="session")
def worker_template():
    modules = ["tests.trl.parts", "rollout_client.trl.distillation"]
    multiprocessing.set_forkserver_preload(modules)
    forkserver.ensure_running()


@pytest.fixture(scope="module")
def forked_workers(worker_template):
    """TRL's worker still gets everything pickled, and shares no memory with the trainer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context.SpawnProcess, "_Popen", vars(context.ForkServerProcess)["_Popen"])
        yield
