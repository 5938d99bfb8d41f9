"""A real server process with the HTTP API, on a tiny model that can call tools."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout_client.testing import tiny_chat_model
from tests.support.http import http_server


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def chat_model(chat_folder):
    return AutoModelForCausalLM.from_pretrained(chat_folder)


@pytest.fixture(scope="session")
def tokenizer(chat_folder):
    return AutoTokenizer.from_pretrained(chat_folder)


@pytest.fixture(scope="session")
def adapter_root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="session")
def served(chat_folder, adapter_root):
    """A test leaves it awake, unpaused, without adapters, and with `chat_model`'s weights."""
    flags = "--adapter-root", adapter_root, "--http-allowed-host", "Rollout.Example"
    with http_server(chat_folder, *flags) as served:
        yield served
