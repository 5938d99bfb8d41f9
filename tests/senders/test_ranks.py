"""`push_weights(group=)` from real ranks to a real server."""

import pytest
import torch

from rollout_client import CorruptUpdateError, InvalidRequestError
from tests.cluster.parts import nudged
from tests.senders import on_ranks
from tests.soak import plan
from tests.support.models import tiny_model
from tests.support.ranks import push_shards, running_ranks
from tests.support.servers import wait_until
from tests.support.weights import (
    assert_serves,
    holds,
    rings_of,
    snapshot,
    weights_server,
)


@pytest.fixture(autouse=True)
def _restore(client, model):
    client.push_weights(model, policy_version=0)
    yield
    for adapter in client.list_adapters():
        client.unload_adapter(adapter.name)
    client.push_weights(model, policy_version=0)


def tensors_of(model):
    return {name: tensor.detach() for name, tensor in model.named_parameters()}


def size_of(model):
    return sum(tensor.nbytes for tensor in model.parameters())


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("form", ["module", "state dict"])
def test_each_fsdp2_rank_sends_its_half_and_gathers_nothing(
    two_ranks, server, client, form, shared_memory
):
    new = tiny_model(seed=1)
    (update, first), (same, second) = two_ranks.run(
        on_ranks.push_model, server.address, new, form, shared_memory=shared_memory
    )
    assert first == second == size_of(new) // 2
    assert update == same
    assert (update.bytes_received, update.shared_memory) == (size_of(new), shared_memory)
    assert client.verify_weights(new) == assert_serves(client, new) == update.policy_version == 1


def test_the_manuals_example_works(two_ranks, server, client):
    two_ranks.run(on_ranks.push_as_the_manual_does, server.address, new := tiny_model(seed=1))
    assert assert_serves(client, new) == 5


def test_ranks_that_hold_the_same_tensors_share_out_the_large_ones(two_ranks, server, client):
    new = tiny_model(seed=1)
    (_, first), (_, second) = two_ranks.run(on_ranks.push_model, server.address, new, "replicated")
    assert first + second == size_of(new)
    assert second == new.model.embed_tokens.weight.nbytes // 2
    assert client.verify_weights(new) == 1


def test_uneven_and_empty_shards_are_cast_and_put_in_their_places(two_ranks):
    # Of two ranks, the second holds nothing of a router with one row.
    settings = {"vocab_size": 301, "num_experts": 1, "num_experts_per_tok": 1}
    old, new = (tiny_model("qwen3_moe", s, moe_intermediate_size=7, **settings) for s in (0, 1))
    with weights_server(old.bfloat16()) as served:
        two_ranks.run(on_ranks.push_model, served.address, new, "module")
        assert holds(served.model, snapshot(new))


@pytest.mark.parametrize("dim", [0, -1], ids=["rows", "columns"])
def test_each_shard_travels_as_a_delta_against_what_its_rank_sent(two_ranks, server, client, dim):
    def push(model):
        update, _ = two_ranks.run(push_shards, server.address, tensors_of(model), dim, delta=True)
        assert client.verify_weights(model) == update.policy_version
        return update

    new = tiny_model(seed=2 + dim)
    assert push(new).delta_tensors == 0
    update = push(stepped := nudged(new))
    assert update.delta_tensors == len(tensors_of(new))
    assert update.bytes_received < size_of(new) / 10

    client.push_weights({"model.norm.weight": torch.ones(48)}, partial=True)
    assert push(nudged(stepped)).delta_tensors == len(tensors_of(new)) - 1


def test_an_adapters_factors_travel_in_shards_too(two_ranks, server, client):
    (_, first), (_, second) = two_ranks.run(on_ranks.push_adapter, server.address, 3)
    assert first == second
    assert plan.verify(client) == {"": 0, plan.ADAPTER: 3}


def test_tensors_that_are_sums_over_the_ranks_are_gathered_first(two_ranks, server, client):
    two_ranks.run(on_ranks.push_partial_sums, server.address, tensors_of(new := tiny_model(seed=1)))
    assert client.verify_weights(new) == 1


def test_the_async_client_takes_a_group(two_ranks, server, client):
    two_ranks.run(on_ranks.push_async, server.address, tensors_of(new := tiny_model(seed=1)))
    assert client.verify_weights(new) == 1


def test_a_repeated_update_id_changes_nothing_however_it_is_shared_out(two_ranks, server, client):
    first, other = (tensors_of(tiny_model(seed=seed)) for seed in (1, 2))
    for tensors in (first, other):
        updates = two_ranks.run(push_shards, server.address, tensors, update_id="in shards")
        assert [update.policy_version for update in updates] == [1, 1]
    assert client.push_weights(other, update_id="in shards").policy_version == 1
    assert client.verify_weights(first) == 1


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("diverges", InvalidRequestError, "is not finite"),
        ("skips", CorruptUpdateError, "hold only 24 of its 48 values"),
        ("typo", InvalidRequestError, "in_flight must be one of"),
        ("differs", InvalidRequestError, "differ in policy_version"),
        ("raises", CorruptUpdateError, "the trainer's own"),
    ],
)
def test_a_fault_on_one_rank_is_raised_on_all(
    two_ranks, server, client, model, rank, fault, kind, cause
):
    tensors = tensors_of(tiny_model(seed=1))
    errors = two_ranks.outcomes(on_ranks.push_with_fault, server.address, tensors, rank, fault)
    assert type(errors[rank]) is (KeyError if fault == "raises" else kind)
    assert type(errors[1 - rank]) is kind
    assert [cause in str(error) for error in errors] == [True, True], errors
    assert client.verify_weights(model) == 0


def test_four_ranks_on_a_grid_and_then_one_that_dies(server, client):
    with running_ranks(4) as ranks:
        for seed, kind in enumerate(["tensor parallel", "copies", "one of the copies"], 1):
            new = tiny_model(seed=seed)
            sent = [
                size for _, size in ranks.run(on_ranks.push_on_a_grid, server.address, new, kind)
            ]
            assert sent.count(0) == (2 if kind == "one of the copies" else 0)
            assert sum(sent) == size_of(new)
            assert client.verify_weights(new) == seed
        tensors = tensors_of(tiny_model(seed=4))
        errors = ranks.outcomes(
            on_ranks.push_with_fault, server.address, tensors, 2, "dies", then_exit=True
        )
    assert isinstance(errors.pop(2), EOFError)
    for error in errors:
        assert (type(error), "Sender 2 of 4" in str(error)) == (CorruptUpdateError, True), error
    assert client.verify_weights(new) == assert_serves(client, new) == 3
    wait_until(lambda: not rings_of(server.process))


def test_what_is_no_process_group_is_refused(client, model):
    with pytest.raises(InvalidRequestError, match=r"group must be a process group .* not int"):
        client.push_weights(model, group=2)
