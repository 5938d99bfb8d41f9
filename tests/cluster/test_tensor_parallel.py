"""One server for a dense model and one for a mixture of experts, each on two ranks."""

import copy
import os
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from rollout_client import RolloutClient
from rollout_grpc.core.errors import InvalidRequestError, RolloutError
from tests.client.test_saving import assert_saved_alike
from tests.cluster.parts import (
    PROMPT,
    all_ended,
    assert_serves,
    family,
    listening_hosts,
    nudged,
    with_lora,
)
from tests.engine.test_routed_experts import own_experts
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model
from tests.support.ranks import push_shards
from tests.support.servers import running_server, wait_until
from tests.support.weights import saved_long_ago

# An odd vocabulary splits unevenly, and a row-sharded layer's bias must be added only once.
SETTINGS = {
    "llama": {"vocab_size": 301, "attention_bias": True, "mlp_bias": True},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "tie_word_embeddings": False,
    },
}


@pytest.fixture(scope="module", params=SETTINGS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def models(kind):
    return [tiny_model(kind, seed, **SETTINGS[kind]) for seed in range(3)]


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = save_checkpoint(models[0], tmp_path_factory.mktemp("model"))
    root = tmp_path_factory.getbasetemp()
    with running_server(folder, "--tensor-parallel", 2, "--weights-root", root) as server:
        yield server


def test_it_matches_the_oracle_before_and_after_an_update(client, models):
    for version, model in enumerate(models[:2]):
        if version:
            client.push_weights(model)
        assert_serves(client, model, version, n=3)
        scored = [position.logprob for position in client.score_top_k(PROMPT).positions]
        assert scored == pytest.approx(oracle_logprobs(model, PROMPT[:1], PROMPT[1:]), abs=1e-3)
        assert client.verify_weights(model) == version


def test_the_shards_are_saved_as_one_checkpoint(client, models, tmp_path):
    client.push_weights(models[1])
    client.save_weights(tmp_path / "saved")
    assert_saved_alike(tmp_path / "saved", save_checkpoint(models[1], tmp_path / "expected"))


def test_a_rank_holds_half_of_every_projection_and_half_of_the_experts(server, models):
    sizes = {name: tensor.numel() for name, tensor in models[0].named_parameters()}
    split = sum(size for name, size in sizes.items() if "_proj" in name and "bias" not in name)
    held = int(server.wait_for(r"Each rank holds about (\d+)%")[1])
    assert 50 <= held <= round(100 - 50 * split / sum(sizes.values()))


def test_the_ranks_run_the_tuned_kernels(server, kind):
    fused = "attention, MLPs, norms" if kind == "llama" else "attention, experts, norms"
    assert f"2 ranks; products by C kernels; C attention; fused {fused};" in server.output


def test_routed_experts_are_those_of_the_whole_model(client, models, kind):
    client.push_weights(models[0])
    ask = partial(client.generate, PROMPT, max_tokens=4, seed=0, return_routed_experts=True)
    if kind == "llama":
        with pytest.raises(InvalidRequestError, match="no mixture-of-experts"):
            ask()
        return
    (sample,) = ask()
    assert list(sample.routed_experts) == own_experts(models[0], [*PROMPT, *sample.token_ids[:-1]])


def test_checkpoints_deltas_and_parts_reach_the_shards(client, models, tmp_path):
    client.push_weights(save_checkpoint(models[2], tmp_path), policy_version=5)
    assert_serves(client, models[2], 5)

    whole = client.push_weights(models[1].state_dict(), delta=True)
    delta = client.push_weights(stepped := nudged(models[1]), delta=True)
    assert delta.bytes_received < whole.bytes_received / 5
    assert_serves(client, stepped, 7)

    layer = stepped.model.layers[1].self_attn.o_proj
    layer.weight.data.neg_()
    client.push_weights({"model.layers.1.self_attn.o_proj.weight": layer.weight}, partial=True)
    assert_serves(client, stepped, 8)


def test_a_trainers_shards_and_a_folder_reach_the_shards(
    server, client, models, two_ranks, tmp_path
):
    for dim in (0, -1):
        for version, model in enumerate([models[dim], nudged(models[dim])]):
            tensors = dict(model.named_parameters())
            update, _ = two_ranks.run(
                push_shards, server.address, tensors, dim, delta=True, policy_version=version
            )
            assert_serves(client, model, version)
        assert update.delta_tensors == len(tensors)
    client.load_weights(saved_long_ago(models[1], tmp_path), policy_version=7)
    assert_serves(client, models[1], 7)


def test_a_bad_update_changes_no_shard(client, models):
    client.push_weights(models[1], policy_version=1)
    broken = copy.deepcopy(models[2])
    broken.model.norm.weight.data[0] = float("inf")
    with pytest.raises(InvalidRequestError, match="not finite"):
        client.push_weights(broken)
    assert_serves(client, models[1], 1)


def test_an_adapter_is_split_as_its_layers_are(client, models, kind):
    client.push_weights(models[0], policy_version=0)
    targets = ["q_proj", "v_proj", "o_proj", *(["up_proj", "down_proj"] if kind == "llama" else [])]
    for version in (1, 2):
        adapted = with_lora(models[0], targets, seed=version)
        client.push_weights(adapted, adapter="tuned")
        assert_serves(client, adapted, version, adapter="tuned")
    assert_serves(client, models[0], 0)


def test_it_sleeps_and_is_woken_by_weights(client, models):
    client.sleep(2)
    client.push_weights(models[2], policy_version=2)
    assert_serves(client, models[2], 2)


def test_the_ranks_listen_on_loopback_alone(server):
    assert listening_hosts([psutil.Process(server.process.pid), *family(server)]) == {"127.0.0.1"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_each_gloo_group_has_one_worker_thread(server):
    """Two can corrupt the heap. A group also has one thread for its sockets."""
    for process in (server.process, *family(server)):
        names = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")]
        assert names.count("pt_gloo_runloop\n") == names.count("gloo_tcp_loop\n") > 0


def test_the_death_of_either_rank_ends_both(server, kind):
    """Last, since it ends the server."""
    (follower,) = family(server)
    with RolloutClient(server.address, timeout=60, retries=0) as client:
        # It is far more than the buffers hold, so it cannot end unread.
        stream = client.stream(PROMPT, n=32, max_tokens=450, ignore_eos=True, top_logprobs=300)
        next(stream)
        os.kill(follower.pid if kind == "llama" else server.process.pid, 9)
        with pytest.raises(RolloutError):
            list(stream)
    assert server.process.wait(60) != 0
    wait_until(lambda: all_ended([follower]))
    if kind == "llama":
        assert "error: Rank 1 of --tensor-parallel 2 has ended" in server.output
