"""The server's actor and a worker's adapter in this process, with no Ray between them."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import PIL.Image
import pytest
from models import oracle_logprobs, save_checkpoint, tiny_model, tiny_moe
from parts import OURS, PROMPT, PYTHON, generate, make_config
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class

from rollout_client import (
    InvalidRequestError,
    PreconditionError,
    RolloutClient,
    RolloutError,
    UnavailableError,
)
from rollout_client.verl.adapter import ServerAdapter
from rollout_client.verl.server import ServerActor


class Handle:
    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, method):
        return SimpleNamespace(remote=getattr(self.actor, method))


@pytest.fixture
def start(run, monkeypatch):
    actors = []

    def start(config, mode=RolloutMode.HYBRID):
        ours = config.actor_rollout_ref
        actors.append(ServerActor(omega_conf_to_dataclass(ours.rollout), ours.model, mode, 0))
        contact = run(actors[-1].start("127.0.0.1", []))
        monkeypatch.setenv("RANK", "0")
        adapter = ServerAdapter(ours.rollout, ours.model)
        adapter._server = Handle(actors[-1])
        return adapter._server, adapter, RolloutClient(contact.address, **contact.client_options)

    yield start
    for actor in actors:
        if actor._process:
            actor._process.stop()


@pytest.mark.parametrize("first", ["verl", "rollout_client.verl.server"])
def test_verl_finds_the_rollout_whatever_is_imported_first(first, tmp_path):
    code = f"""import {first}
from verl.workers.rollout import get_rollout_class, replica
get_rollout_class("rollout_grpc"), replica.get_rollout_replica_class("rollout_grpc")"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_lora_is_served_beside_a_base_that_sleep_keeps(run, start, folder):
    server, adapter, client = start(make_config(folder, "actor_rollout_ref.model.lora_rank=4"))
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(tiny_model(seed=1), config)
    weights = model.base_model.model.state_dict().items()
    base = [(name, tensor) for name, tensor in weights if "lora_" not in name]
    options = {"peft_config": config.to_dict(), "global_steps": 2}
    factors = peft.get_peft_model_state_dict(model).items()

    run(adapter.release())
    assert client.info().sleep_level == 1
    run(adapter.update_weights(base, base_sync_done=False, **options))
    run(adapter.update_weights(factors, base_sync_done=True, **options))
    run(adapter.resume(["kv_cache"]))
    output = run(generate(server))
    assert output.extra_fields["global_steps"] == 2
    expected = oracle_logprobs(model, PROMPT, output.token_ids)
    assert output.log_probs == pytest.approx(expected, abs=2e-4)

    options["peft_config"]["use_dora"] = True
    with pytest.raises(InvalidRequestError, match=r"use_dora.*lora\.merge"):
        run(adapter.update_weights(factors, base_sync_done=True, **options))


def test_experts_limits_seeds_and_a_server_that_is_lost(run, start, tmp_path):
    from verl.workers.engine.fsdp.utils import unfuse_moe_params

    options = {"enable_rollout_routing_replay": True, "full_determinism": True, "ignore_eos": True}
    lengths = {"prompt_length": 10, "response_length": 20, "max_model_len": 40}
    folder, model = save_checkpoint(tiny_moe(), tmp_path / "model"), tiny_moe(seed=1)
    config = make_config(folder, f"{OURS}.log_dir={tmp_path}/logs", **options, **lengths)
    server, adapter, _ = start(config)
    run(adapter.update_weights(unfuse_moe_params(model.state_dict().items()), global_steps=1))

    def sample(prompt=PROMPT, request_id="r", **params):
        return run(server.actor.generate(np.array(prompt), params, request_id))

    output = sample(logprobs=True)
    expected = oracle_logprobs(model, PROMPT, output.token_ids)
    assert output.log_probs == pytest.approx(expected, abs=2e-4)
    assert output.routed_experts.shape == (3 + 20 - 1, 2, 2)
    assert sample().log_probs is None
    assert sample().token_ids == output.token_ids != sample(request_id="other").token_ids
    assert [len(sample([5] * n).token_ids) for n in (10, 25, 35)] == [20, 5, 1]
    assert [len(sample(max_new_tokens=n).token_ids) for n in (2, 99)] == [2, 37]
    for call, reason in [
        (lambda: sample([5] * 40), "40"),
        (lambda: sample(n=2), "one sample"),
        (lambda: sample(best_of=2), "best_of"),
        (lambda: run(server.actor.generate(PROMPT, {}, "r", video_data=[1])), "video_data"),
        (lambda: run(adapter.update_weights([], "delta_flush")), "delta_flush"),
    ]:
        with pytest.raises((InvalidRequestError, TypeError), match=reason):
            call()

    server.actor._process.restart()
    with pytest.raises(PreconditionError, match=r"version 0 .* sent it version 1"):
        sample()
    server.actor._process.stop()
    with pytest.raises(UnavailableError, match=f"exited .*{tmp_path}/logs"):
        sample()


def test_images_reach_the_model_and_their_placeholder_is_never_sampled(
    run, start, tmp_path, monkeypatch
):
    code = "import sys, tests.support.vision as v; v.save_vlm(*v.tiny_vlm('llava'), sys.argv[1])"
    subprocess.run([PYTHON, "-c", code, tmp_path], cwd=Path(__file__).parents[3], check=True)
    config = make_config(tmp_path)
    placeholder = omega_conf_to_dataclass(config.actor_rollout_ref.model).hf_config.image_token_id
    # verl loads only processors that need torchvision.
    processor = SimpleNamespace(image_token_id=placeholder, chat_template="-")
    monkeypatch.setattr("verl.workers.config.model.hf_processor", lambda *_, **__: processor)
    server, _, client = start(config)

    images = [PIL.Image.new("RGB", (32, 32), "red")]
    chat = [{"role": "user", "content": "What?"}]
    options = {"temperature": 0, "max_tokens": 6}
    (direct,) = client.generate(chat, images=images, return_prompt_token_ids=True, **options)
    prompt = list(direct.prompt_token_ids)
    output = run(server.actor.generate(prompt, options, "r", images, video_data=None))
    assert output.token_ids == list(direct.token_ids)
    output = run(generate(server, allowed_token_ids=[placeholder, 5], max_tokens=30))
    assert set(output.token_ids) == {5}


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("actor_rollout_ref.rollout.data_parallel_size=2", "data_parallel_size=2"),
        ("actor_rollout_ref.rollout.quantization=fp8", "quantization=fp8"),
        ("actor_rollout_ref.rollout.logprobs_mode=raw_logprobs", "logprobs_mode"),
        ("actor_rollout_ref.rollout.prometheus.enable=True", "prometheus"),
        ("actor_rollout_ref.rollout.tensor_model_parallel_size=4", "share one node"),
        (f"+{OURS}.python=null", "Set one of"),
        (f"+{OURS}.pyhton=x", "no setting 'pyhton'"),
        (f"+{OURS}.flags=--portable", "must be a list"),
        (f"+{OURS}.timeout=soon", "timeout"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_before_anything_starts(
    override, reason, folder
):
    ours = make_config(folder, override).actor_rollout_ref
    with pytest.raises(InvalidRequestError, match=reason):
        get_rollout_replica_class("rollout_grpc")(0, ours.rollout, ours.model, gpus_per_node=2)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        (f"+{OURS}.python=/no/python", "interpreter cannot be run"),
        (f"+{OURS}.python={sys.executable}", "exited with status"),
        ("actor_rollout_ref.model.lora_rank=4", r"lora\.merge=True"),
    ],
)
def test_a_replica_that_cannot_start_says_why(override, reason, start, folder):
    with pytest.raises(RolloutError, match=reason):
        start(make_config(folder, override), RolloutMode.STANDALONE)
