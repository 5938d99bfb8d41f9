"""A Llama that is trained in JAX, in an environment that has the light client and no torch."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.flax import load_file

from rollout_client import InvalidRequestError, RolloutClient, WeightMismatchError, to_batch
from rollout_client.training import LocalServer

PYTHON = os.environ["ROLLOUT_SERVER_PYTHON"]
PROMPTS = [[5, 6, 7], [9, 8, 7, 6, 5]]
LAYERS, HEAD = 2, 8


def token_logprobs(weights, tokens):
    """Of `tokens[:, 1:]`, by a forward pass that shares no code with the server."""
    rows, length = tokens.shape
    angles = jnp.arange(length)[:, None, None] / 10_000 ** (jnp.arange(0, HEAD, 2) / HEAD)

    def norm(x, name):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}_proj.weight"].T

    def rotate(x):
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{n}").reshape(rows, length, -1, HEAD) for n in "qkv"
        )
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += linear(mixed.reshape(rows, length, -1), f"{layer}.self_attn.o")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gated = jax.nn.silu(linear(h, f"{layer}.mlp.gate")) * linear(h, f"{layer}.mlp.up")
        x += linear(gated, f"{layer}.mlp.down")
    table = jax.nn.log_softmax(norm(x, "model.norm") @ weights["model.embed_tokens.weight"].T)
    return jnp.take_along_axis(table[:, :-1], tokens[:, 1:, None], -1)[..., 0]


@jax.jit
def step(weights, tokens, mask, advantages):
    def loss(weights):
        logprobs = token_logprobs(weights, tokens)
        return -(advantages * logprobs * mask).sum() / mask.sum(), logprobs

    gradients, logprobs = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.map(lambda w, g: w - 0.5 * g, weights, gradients), logprobs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    code = "import sys, tests.support.models as m; m.save_checkpoint(m.tiny_model(), sys.argv[1])"
    subprocess.run([PYTHON, "-c", code, folder], cwd=Path(__file__).parents[3], check=True)
    return folder


@pytest.fixture
def client(folder, dtype, tmp_path):
    flags = ["--model", str(folder), "--dtype", dtype, "--device", "cpu", "--threads", "1"]
    server = LocalServer(flags, tmp_path / "log", 600, python=PYTHON)
    try:
        server.wait_until_listening()
        with RolloutClient(server.address, token=server.write_token) as client:
            yield client
    finally:
        server.stop()


def test_the_command_line_runs_where_there_is_no_torch(tmp_path):
    assert not any(map(importlib.util.find_spec, ["torch", "transformers"]))
    subprocess.run([sys.executable, "-m", "rollout_client", "--help"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dtype", ["float32"])
def test_a_loop_in_jax_samples_from_the_weights_that_it_pushes_and_learns(client, folder, tmp_path):
    weights, means = load_file(folder / "model.safetensors"), []
    for version in range(15):
        groups = client.generate_many(
            PROMPTS, n=32, max_tokens=4, ignore_eos=True, seed=2 * version
        )
        rewards = np.array([[np.mean(np.less(s.token_ids, 100)) for s in g] for g in groups])
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std() + 1e-6)
        means.append(rewards.mean())
        if not advantages.any():  # It has learnt all there is, and a step would change nothing.
            break
        batch = to_batch(groups, pad_to_multiple_of=16)
        mask = batch.loss_mask[:, 1:]
        weights, logprobs = step(weights, batch.token_ids, mask, advantages.reshape(-1, 1))
        assert np.asarray(logprobs * mask) == pytest.approx(batch.logprobs[:, 1:], abs=1e-3)
        assert set(batch.policy_versions[batch.loss_mask]) == {version}

        with pytest.raises(WeightMismatchError):
            client.verify_weights(weights)
        client.push_weights(weights)
        assert client.verify_weights(weights) == version + 1
    print(f"Rewards: {np.round(means, 2)}")
    assert means[-1] > means[0] + 0.2

    client.save_weights(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert jax.tree.all(jax.tree.map(jnp.array_equal, saved, weights))


@pytest.mark.parametrize("dtype", ["bfloat16"])
def test_bfloat16_arrays_travel_as_deltas_and_a_deleted_one_is_named(client, folder):
    name, wide = "model.norm.weight", load_file(folder / "model.safetensors")
    weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), wide)
    client.verify_weights(wide)
    whole = client.push_weights(weights, delta=True).bytes_received
    before = client.score_top_k(PROMPTS[1])

    weights[name] = weights[name].at[3].set(7)
    assert 0 < client.push_weights(weights, delta=True).bytes_received < whole / 100
    assert client.verify_weights(weights) == 2
    assert client.score_top_k(PROMPTS[1]).positions != before.positions

    weights[name].delete()
    with pytest.raises(InvalidRequestError, match=f"{name}.*deleted"):
        client.push_weights(weights)
