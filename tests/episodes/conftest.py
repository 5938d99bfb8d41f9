import pytest
from transformers import AutoModelForCausalLM

from rollout_client.testing import tiny_chat_model
from tests.episodes.parts import running_rig


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def chat_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def shared_rig(folder):
    with running_rig(folder) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    """A test leaves it unpaused, and with `chat_model`'s weights."""
    shared_rig.policy.replies.clear()
    return shared_rig
