"""A real server process with the HTTP API, on a tiny model that can call tools."""

import contextlib
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout_client import RolloutClient
from rollout_client.testing import tiny_chat_model
from rollout_grpc.core.weights import DType
from rollout_grpc.embedded import EmbeddedServer, EngineOptions
from tests.support.chat_templates import real_chat_template
from tests.support.dialects import Playback
from tests.support.http import http_client, http_server
from tests.support.models import tiny_model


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


@pytest.fixture(scope="session")
def playback(chat_folder, tmp_path_factory):
    """A tiny model under Qwen3's chat template, whose tokenizer declares no response template."""
    tokenizer = AutoTokenizer.from_pretrained(chat_folder, response_template=None)
    tokenizer.add_tokens(["<think>", "</think>"])
    vocabulary = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = tiny_model("qwen3", max_position_embeddings=4096, **vocabulary)
    folder = tmp_path_factory.mktemp("playback")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    template = real_chat_template("qwen3")
    options = EngineOptions(model=str(folder), chat_template=template, device="cpu", portable=True)
    playback = Playback()
    server = EmbeddedServer(replace(options, dtype=DType.FLOAT32), playback.over, http=True)
    with (
        contextlib.closing(server),
        RolloutClient(server.address) as playback.grpc,
        http_client(server.http_url) as playback.http,
    ):
        playback.url, playback.model, playback.name = server.http_url, model, str(folder)
        yield playback
