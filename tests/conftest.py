"""Fixtures that every test may use."""

import gc
import os
import random
import secrets
import sys
from unittest.mock import patch

# Before torch is imported: OpenMP threads that spin on shared cores slow everything down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# TRL's trainers would report each run to the Hub.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# PEFT imports bitsandbytes, which would fetch a kernel from the Hub.
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import pytest

from rollout_client import RolloutClient
from tests.support import forking
from tests.support.servers import running_server


def pytest_configure(config):
    runs_tests = hasattr(config, "workerinput") or not config.getoption("numprocesses", None)
    if runs_tests and sys.platform == "linux":
        forking.prepare()


def pytest_collection_finish():
    """Each training run asks for a full collection, which would walk all that was imported."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def collected():
    """Other files' garbage must not log or warn in the middle of a test."""
    gc.collect()


@pytest.fixture(autouse=True)
def seeded():
    """The same draws whatever ran before, in torch and in an engine of this process."""
    import torch

    torch.manual_seed(0)
    with patch.object(secrets, "randbits", random.Random(0).getrandbits):
        yield


@pytest.fixture(scope="session")
def model():
    """The tiny model that `server` serves. Leave its weights as they are."""
    from tests.support.models import tiny_model

    return tiny_model()


@pytest.fixture(scope="session")
def model_folder(model, tmp_path_factory):
    from tests.support.models import save_checkpoint

    return save_checkpoint(model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(model_folder):
    """One server for the whole run. A test that pushes other weights pushes `model` back."""
    with running_server(model_folder) as server:
        yield server


@pytest.fixture
def client(server):
    with RolloutClient(server.address, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def two_ranks():
    """Two processes in a gloo group, as a trainer's ranks are."""
    from tests.support.ranks import running_ranks

    with running_ranks() as ranks:
        yield ranks


@pytest.fixture
def idle_scripted():
    """A server over a scripted backend, which the test starts."""
    from tests.support.scripted import scripted_server

    with scripted_server() as server:
        yield server


@pytest.fixture
def scripted(idle_scripted):
    return idle_scripted.start()
