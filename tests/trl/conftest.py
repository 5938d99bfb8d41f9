"""A new interpreter takes over ten seconds to import TRL, so most tests fork their processes."""

import pytest

from tests.support import fork_server
from tests.support.trainers import address, own_servers  # noqa: F401


@pytest.hookimpl(trylast=True)
def pytest_collection_finish(session):
    if any("forked_workers" in getattr(item, "fixturenames", ()) for item in session.items):
        # The workers' output then goes where that of the tests does.
        capture = session.config.pluginmanager.getplugin("capturemanager")
        capture.resume_global_capture()
        fork_server.start("tests.trl.parts", "rollout_client.trl.distillation")
        capture.suspend_global_capture()


@pytest.fixture(scope="module")
def forked_workers():
    with fork_server.in_place_of_spawn():
        yield
