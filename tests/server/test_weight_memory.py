"""The deeper sleep and in-place updates, with the memory of a real server's process."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from rollout_client import (
    ConflictError,
    InvalidRequestError,
    PreconditionError,
    RolloutClient,
    WeightMismatchError,
)
from tests.soak.sender import send_small_batches
from tests.support.models import save_checkpoint, tiny_model
from tests.support.servers import running_server, wait_until
from tests.support.weights import assert_serves, lora_model, snapshot, train

NORM = "model.norm.weight"
CACHE_TOKENS = 1024
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="others count freed pages longer")


def resident(server):
    return psutil.Process(server.process.pid).memory_info().rss


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its weights take 57 MB, and its cache 17 MB."""
    sizes = {"hidden_size": 256, "intermediate_size": 6144, "head_dim": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    model = tiny_model(initializer_range=0.02, vocab_size=8192, **sizes, **heads)
    model.folder = save_checkpoint(model, tmp_path_factory.mktemp("large"))
    model.size = sum(parameter.nbytes for parameter in model.parameters())
    return model


def changed(model):
    model.model.norm.weight.data += 0.5
    return model


@needs_linux
def test_the_deeper_sleep_returns_the_memory_and_an_update_wakes_it(large):
    with (
        running_server(large.folder, "--portable", "--kv-cache-tokens", CACHE_TOKENS) as server,
        RolloutClient(server.address) as client,
    ):
        for token in range(4):
            client.generate([token] * 250, max_tokens=1)
        held = large.size + CACHE_TOKENS * 2 * 2 * 4 * 256 * 4
        awake = resident(server)
        client.sleep(2)
        assert awake - resident(server) >= 0.8 * held

        for _ in range(2):
            client.push_weights(changed(large))
            assert_serves(client, large)
        awake = resident(server)
        client.sleep(2)
        assert awake - resident(server) >= 0.8 * 2 * large.size, "The spares go too."


@needs_linux
@pytest.mark.parametrize("in_place", [False, True])
def test_staging_takes_a_second_copy_until_it_fails_and_in_place_takes_none(large, in_place):
    def failing():
        yield from large.named_parameters()
        wait_until(lambda: in_place or resident(server) - before > 0.7 * large.size)
        raise KeyError

    with (
        running_server(large.folder, "--portable", *["--in-place-updates"] * in_place) as server,
        RolloutClient(server.address) as client,
    ):
        before = resident(server)
        with pytest.raises(KeyError):
            client.push_weights(failing())
        wait_until(lambda: resident(server) - before < 0.3 * large.size)
        client.push_weights(changed(large))
        wait_until(lambda: (resident(server) - before < 0.3 * large.size) == in_place)
        assert_serves(client, large)


def test_after_the_deeper_sleep_only_a_whole_update_is_taken(server, client, model):
    new = tiny_model(seed=1)
    trainer = lora_model(new)
    client.push_weights(trainer, adapter="a")
    client.push_weights(new, delta=True)
    before = client.info().updates
    client.sleep(2)
    client.sleep(2)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(assert_serves, client, new)
        try:
            with pytest.raises(WeightMismatchError, match="no usable weights"):
                client.verify_weights(new)
            with pytest.raises(PreconditionError, match=r"partial.*needs all"):
                client.push_weights({NORM: new.model.norm.weight}, partial=True)
            with pytest.raises(InvalidRequestError, match=r"lacks 19 .*needs all"):
                client.push_weights({NORM: new.model.norm.weight}, delta=True)
            assert client.info().needs_weights
        finally:
            update = client.push_weights(new, delta=True, policy_version=77)
        assert (update.delta_tensors, waiting.result()) == (0, 77)
    assert_serves(client, trainer, adapter="a")

    info = client.info()
    assert (info.needs_weights, info.sleep_level) == (False, 0)
    assert info.updates.count == before.count + 1
    assert info.updates.bytes_received == before.bytes_received + update.bytes_received
    assert info.updates.seconds - before.seconds > update.stall_seconds > 0
    assert len(re.findall(r"Serving version 77 of the weights: 0\.2 MB in", server.output)) == 1

    def sleeping_midway():
        with pytest.raises(ConflictError):
            client.sleep(2)
        yield from model.named_parameters()

    client.push_weights(sleeping_midway(), policy_version=0)
    client.unload_adapter("a")


def test_a_failed_update_in_place_stops_the_serving_until_a_whole_one(model, model_folder):
    new = tiny_model(seed=1)
    with (
        running_server(model_folder, "--in-place-updates") as server,
        RolloutClient(server.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        with pytest.raises(InvalidRequestError, match="no tensor for"):
            client.push_weights({"unknown": torch.ones(1)})
        assert_serves(client, model)

        with pytest.raises(InvalidRequestError, match=r"not finite.*Send it a whole update"):
            client.push_weights(snapshot(new) | {NORM: torch.full([48], torch.nan)})
        with pytest.raises(PreconditionError, match="failed while it was being written in place"):
            client.generate([1, 2, 3])
        with pytest.raises(PreconditionError, match="needs all"):
            client.push_weights({NORM: new.model.norm.weight}, partial=True)
        assert client.info().needs_weights

        client.push_weights(new, delta=True)
        assert_serves(client, new)
        new.model.norm.weight.data[3] += 1
        assert client.push_weights(new, delta=True).delta_tensors == 20
        assert_serves(client, new)
        train(new.model.layers[0], 1)
        client.push_weights(new.model.layers[0].state_dict(prefix="model.layers.0."), partial=True)
        assert client.verify_weights(new) == 3

        def slowly():
            yield from list(model.named_parameters())[:10]
            wait_until(lambda: client.info().needs_weights)
            during.append(threads.submit(assert_serves, client, model))
            wait_until(lambda: client.info().waiting_sequences)
            yield from list(model.named_parameters())[10:]

        during = []
        with pytest.MonkeyPatch.context() as patch:
            send_small_batches(patch.setattr)
            client.push_weights(slowly())
        assert during[0].result() == 4
