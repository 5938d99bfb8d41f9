"""Adapters from a trainer to a real server, against PEFT's own forward pass."""

import dataclasses
import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout_client import InvalidRequestError, LoraWeights, WeightMismatchError, why_not_adapter
from rollout_grpc.core.peft_folders import is_adapter_folder
from tests.support.models import oracle_logprobs, tiny_model
from tests.support.weights import assert_serves, holds, lora_model, snapshot, train, weights_server

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(autouse=True)
def _restore(client, model):
    yield
    for adapter in client.list_adapters():
        client.unload_adapter(adapter.name)
    client.push_weights(model, policy_version=0)


@pytest.mark.parametrize("shared_memory", [None, False])
def test_an_adapter_synced_three_times_is_served_beside_the_base(client, model, shared_memory):
    trainer = lora_model(model)
    for version in (1, 2, 3):
        before = snapshot(train(trainer, version))
        update = client.push_weights(trainer, adapter="é x/y", shared_memory=shared_memory)
        assert (update.adapter, update.policy_version) == ("é x/y", version)
        assert assert_serves(client, trainer, adapter="é x/y") == version
        assert client.verify_weights(trainer, adapter="é x/y") == version
        assert holds(trainer, before)
    assert assert_serves(client, model) == client.verify_weights(model)
    (listed,) = client.list_adapters()
    assert dataclasses.astuple(listed) == ("é x/y", 3, 4, update.bytes_received)
    client.unload_adapter("é x/y")
    with pytest.raises(InvalidRequestError, match="no adapter 'é x/y'"):
        client.verify_weights(trainer, adapter="é x/y")


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "lora_alpha": 6, "lora_dropout": 0.5},
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"^" + UP: 32}},
        {"target_modules": ["v_proj"], "layers_to_transform": [1], "init_lora_weights": "gaussian"},
    ],
)
def test_a_model_and_its_folder_give_the_same_adapter(client, model, options, tmp_path):
    trainer = lora_model(model, **options)
    trainer.save_pretrained(tmp_path)
    assert is_adapter_folder(tmp_path)
    reports = []
    client.push_weights(tmp_path, adapter="folder", progress=lambda *done: reports.append(done))
    client.push_weights(torch.nn.ModuleDict({"module": trainer}), adapter="model")
    for name in ("folder", "model"):
        assert_serves(client, trainer, adapter=name)
        client.verify_weights(trainer, adapter=name)
        client.verify_weights(tmp_path, adapter=name)
    size = (tmp_path / "adapter_model.safetensors").stat().st_size
    assert reports == sorted(reports)
    assert reports[0] < reports[-1] == (size, size)


def test_a_peft_models_adapters_go_by_their_names_or_else_the_active_one_does(client, model):
    trainer = lora_model(model, name="math")
    trainer.add_adapter("code", peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    for name in ("math", "code", "active"):
        client.push_weights(trainer, adapter=name)
    client.push_weights(LoraWeights.of(trainer, "code"), adapter="renamed")
    for own, served in [
        ("math", "math"),
        ("math", "active"),
        ("code", "code"),
        ("code", "renamed"),
    ]:
        trainer.set_adapter(own)
        assert_serves(client, trainer.eval(), adapter=served)
    trainer.base_model.set_adapter(["math", "code"])
    assert client.push_weights(trainer, adapter="both").adapter == ""
    assert_serves(client, trainer)


def test_verifying_sees_values_scales_and_modules(client, model):
    lora = LoraWeights.of(lora_model(model, target_modules=["up_proj"]))
    client.push_weights(lora, adapter="a")
    factors, (a, b) = dict(lora.tensors), (f"{UP}.lora_{factor}.weight" for factor in "AB")
    more = LoraWeights.of(lora_model(model, target_modules=["up_proj", "q_proj"]))
    for source, count in [
        (LoraWeights((factors | {b: -factors[b]}).items(), lora.scales), 1),
        (LoraWeights(lora.tensors, lora.scales | {UP: 3.0}), 2),
        (LoraWeights([(a, factors[a]), (b, factors[b])], {UP: 2.0}), 2),
        (LoraWeights((dict(more.tensors) | factors).items(), more.scales), 4),
    ]:
        with pytest.raises(WeightMismatchError, match="another adapter 'a'") as error:
            client.verify_weights(source, adapter="a")
        assert len(error.value.tensors) == count


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"init_lora_weights": "pissa"}, "'pissa', changes the base weights"),
        ({"target_modules": [], "target_parameters": ["up_proj.weight"]}, "target_parameters"),
        ({}, "also trains 'model.norm.weight'"),
    ],
)
def test_what_is_no_plain_adapter_is_sent_merged_and_says_so_once(
    client, model, options, reason, caplog, tmp_path
):
    trainer = lora_model(model, **options)
    trainer.get_base_model().model.norm.requires_grad_(not options or "modules_to_save" in options)
    assert reason in why_not_adapter(trainer)
    for seed in (1, 2):
        assert client.push_weights(train(trainer, seed), adapter="a").adapter == ""
        client.verify_weights(trainer, adapter="a")
        assert_serves(client, trainer)
    said = [record for record in caplog.records if record.name.startswith("rollout_client")]
    assert [reason in record.message for record in said] == [True]
    assert client.list_adapters() == ()
    if options:
        trainer.save_pretrained(tmp_path)
        with pytest.raises(InvalidRequestError, match=f"{reason}.*sent merged"):
            client.push_weights(tmp_path, adapter="a")


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_an_adapted_head_or_embedding_is_sent_merged(module):
    base = tiny_model(tie_word_embeddings=False)
    trainer = lora_model(base, target_modules=[module, "q_proj"])
    assert module in why_not_adapter(trainer)
    with weights_server(base) as served:
        assert served.client.push_weights(trainer, adapter="a").adapter == ""
        tokens = [1, 2], [3, 4]
        expected = oracle_logprobs(trainer, *tokens)
        assert oracle_logprobs(base, *tokens) == pytest.approx(expected, abs=1e-4)


def test_routed_experts_and_other_methods_are_no_plain_adapters(model):
    moe = tiny_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
    with warnings.catch_warnings(action="ignore"):
        assert why_not_adapter(lora_model(moe, target_modules=["q_proj", "down_proj"]))
    assert why_not_adapter(lora_model(moe, target_modules=["q_proj"])) is None
    ia3 = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    assert "'IA3', not 'LORA'" in why_not_adapter(peft.get_peft_model(tiny_model(), ia3))
    assert why_not_adapter(model) == "it is no PEFT model"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rank_8_adapter_sends_under_3_percent_of_a_full_update(dtype):
    """Of SmolLM2-135M's width. Its vocabulary, which would lower the share, is left out."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 96, "num_hidden_layers": 1}
    base = tiny_model(**sizes)
    trainer = lora_model(base, r=8)
    with weights_server(tiny_model(**sizes).to(dtype)) as served:
        whole = served.client.push_weights(base).bytes_received
        assert served.client.push_weights(trainer, adapter="a").bytes_received < 0.03 * whole
        served.client.verify_weights(trainer, adapter="a")


def test_a_source_that_is_no_adapter_is_named_and_changes_nothing(client, model, tmp_path):
    trainer = lora_model(model)
    client.push_weights(trainer, adapter="a")
    lora = LoraWeights.of(trainer)

    def folder(name, tensors=lambda tensors: tensors, text=None, **changes):
        trainer.save_pretrained(path := tmp_path / name)
        config, file = path / "adapter_config.json", path / "adapter_model.safetensors"
        config.write_text(text or json.dumps(json.loads(config.read_text()) | changes))
        changed = tensors({key: value.clone() for key, value in load_file(file).items()})
        file.unlink() if changed is None else save_file(changed, file)
        return path

    for source, options, reason in [
        (model, {}, "the source is LlamaForCausalLM"),
        (trainer.state_dict(), {}, "comes from a PEFT model"),
        (trainer, {"adapter": "a\nb"}, "printable"),
        (trainer, {"adapter": "a" * 257}, "257 characters"),
        (trainer, {"adapter": True}, "must be text"),
        (trainer, {"partial": True}, "replaces an adapter whole"),
        (trainer, {"delta": True}, "always sent whole"),
        (lora, {"adapter": None}, "Give the name"),
        (LoraWeights(lora.tensors[2:], lora.scales), {}, "lacks"),
        (LoraWeights(lora.tensors, {}), {}, "has a scale"),
        (lora_model(tiny_model(hidden_size=24)), {}, "is for the served model"),
        (folder("fine"), {"adapter": None}, "Give the name"),
        (folder("pickled", lambda _: None), {}, "has no adapter_model.safetensors"),
        (folder("empty", lambda _: {}), {}, "no tensors"),
        (folder("head", lambda t: t | {"lm_head.weight": torch.ones(1)}), {}, "no LoRA factor"),
        (folder("nan", lambda t: {k: v / 0 for k, v in t.items()}), {}, "not finite"),
        (folder("cut", text="{"), {}, "cannot be read"),
        (folder("list", text="[]"), {}, "holds no JSON object"),
        (folder("rank", r=5), {}, "configured rank is 5"),
        (folder("alpha", lora_alpha="8"), {}, 'lora_alpha is "8", but must be a number'),
        (folder("true", alpha_pattern={"q_proj": True}), {}, "'q_proj'. is true, but must be"),
        (folder("text", use_rslora="false"), {}, 'use_rslora is "false", but must be true or'),
        (folder("pattern", alpha_pattern={"(": 1}), {}, "cannot be read"),
        (folder("future", use_something_new=True), {}, "sets 'use_something_new'"),
    ]:
        with pytest.raises(InvalidRequestError, match=reason):
            client.push_weights(source, **{"adapter": "a"} | options)
    assert assert_serves(client, trainer, adapter="a") == 1
