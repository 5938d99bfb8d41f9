"""Shards and folders, behind replicas and written in place."""

import os
from functools import partial

import pytest

from rollout_client import CorruptUpdateError, InvalidRequestError, RolloutClient
from tests.cluster.fleets import running_fleet
from tests.cluster.parts import assert_all_serve, assert_serves, nudged
from tests.senders import on_ranks
from tests.soak import plan
from tests.support.models import tiny_model
from tests.support.ranks import push_shards
from tests.support.servers import running_server
from tests.support.weights import lora_model, saved_long_ago


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module", params=["replicas", "in place"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def address(kind, model_folder, root):
    if kind == "replicas":
        running = running_fleet(model_folder, weights_root=root)
    else:
        running = running_server(model_folder, "--weights-root", root, "--in-place-updates")
    with running as server:
        yield server.address


@pytest.fixture
def client(address):
    with RolloutClient(address, timeout=60) as client:
        yield client


@pytest.fixture
def check(kind, client):
    return partial(assert_all_serve if kind == "replicas" else assert_serves, client)


def test_shards_their_deltas_and_an_adapters_are_served(two_ranks, address, client, check):
    for dim in (0, -1):
        new = tiny_model(seed=2 + dim)
        for version, model in enumerate([new, nudged(new)]):
            tensors = dict(model.named_parameters())
            update, _ = two_ranks.run(
                push_shards, address, tensors, dim, delta=True, policy_version=version
            )
            check(model, version)
        assert update.delta_tensors == len(tensors)
    two_ranks.run(on_ranks.push_adapter, address, 3)
    assert client.verify_weights(plan.adapter_of(3), adapter=plan.ADAPTER) == 3


def test_a_rank_that_gives_up_leaves_the_old_weights(two_ranks, kind, address, client, check):
    client.push_weights(old := tiny_model(), policy_version=4)
    tensors = dict(tiny_model(seed=1).named_parameters())
    error, _ = two_ranks.outcomes(on_ranks.push_with_fault, address, tensors, 1, "skips")
    assert isinstance(error, CorruptUpdateError)
    if kind == "in place":
        assert "holds no usable weights" in str(error)
        two_ranks.run(on_ranks.push_model, address, old, "module", policy_version=4)
    check(old, 4)


def test_a_folder_is_served_and_a_cut_one_is_not(root, client, check):
    folder = saved_long_ago(new := tiny_model(seed=3), root / "step", max_shard_size="60KB")
    client.load_weights(folder, policy_version=9)
    check(new, 9)
    client.load_weights(saved_long_ago(adapted := lora_model(new), root / "lora"), adapter="read")
    check(adapted, 1, adapter="read")

    saved_long_ago(tiny_model(), folder, max_shard_size="60KB")
    os.truncate(last := max(folder.glob("*.safetensors")), 1000)
    os.utime(last, (0, 0))
    with pytest.raises(InvalidRequestError, match="still being written"):
        client.load_weights(folder)
    check(new, 9)
