"""Weights under the names and in the forms that checkpoints and partial models give them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollout_client import InvalidRequestError, RolloutClient, WeightMismatchError, why_not_adapter
from rollout_client.weights import reader
from tests.support.models import save_checkpoint, tiny_model
from tests.support.servers import running_server
from tests.support.weights import assert_serves, holds, lora_model, snapshot, train, weights_server

EXPERT = "model.layers.1.mlp.experts.10.up_proj.weight"
FUSED = "model.layers.1.mlp.experts.gate_up_proj"


def moe(seed):
    """With over ten experts, whose names sort otherwise as text than as numbers."""
    sizes = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return tiny_model("qwen3_moe", seed, **sizes)


def saved(model, folder):
    model.save_pretrained(folder)
    return {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


def vision_language(family, seed):
    small = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    text = small | {"num_hidden_layers": 1, "num_key_value_heads": 1, "vocab_size": 64}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    vision = small | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 6}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
        vision |= {"out_hidden_size": 16, "patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    torch.manual_seed(seed)
    return train(transformers.AutoModelForImageTextToText.from_config(config).eval(), seed)


def test_qwen3_moe_arrives_live_and_as_a_folder_in_chunks_smaller_than_an_expert(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 1001)
    folder = save_checkpoint(moe(2), tmp_path / "new", max_shard_size="40KB")
    with (
        running_server(save_checkpoint(moe(0), tmp_path / "old")) as server,
        RolloutClient(server.address) as client,
    ):
        client.push_weights(moe(1).named_parameters())
        assert_serves(client, moe(1))
        with pytest.raises(WeightMismatchError) as error:
            client.verify_weights(folder)
        assert EXPERT in error.value.tensors
        client.push_weights(folder)
        assert_serves(client, moe(2))
        assert client.verify_weights(folder) == client.verify_weights(moe(2)) == 2


def test_single_experts_are_counted_checked_and_replaced(tmp_path):
    parts = saved(moe(1), tmp_path)
    fewer = {name: tensor for name, tensor in parts.items() if name != EXPERT}
    with weights_server(moe(0).bfloat16()) as served:
        for source, reason in [
            (fewer, f"lacks 1 of the served tensors: '{EXPERT}'"),
            (parts | {EXPERT: parts[EXPERT].T}, rf"'{EXPERT}' has shape \[48, 16\]"),
            (parts | {EXPERT: parts[EXPERT] / 0}, f"'{EXPERT}' is not finite"),
            (parts | {EXPERT.replace("10", "12"): parts[EXPERT]}, "no tensor for 1 of"),
            (parts | {EXPERT.removeprefix("model."): -parts[EXPERT]}, "declared twice"),
            ({FUSED: moe(1).state_dict()[FUSED]} | parts, "declared twice"),
            (parts | {FUSED: moe(2).state_dict()[FUSED]}, "differ"),
        ]:
            with pytest.raises(InvalidRequestError, match=reason):
                served.client.push_weights(source)
        assert holds(served.model, snapshot(moe(0)))

        for _ in range(2):
            served.client.push_weights(parts, delta=True)
            assert holds(served.model, snapshot(moe(1)))
        with pytest.raises(WeightMismatchError) as error:
            served.client.verify_weights(fewer)
        assert error.value.tensors == (FUSED,)

        served.client.push_weights({EXPERT: torch.zeros(16, 48)}, partial=True)
        expected = snapshot(moe(1))
        expected[FUSED][10, 16:] = 0
        assert holds(served.model, expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: tiny_model("mixtral", seed, num_local_experts=3),
        lambda seed: tiny_model("gpt_neox", seed, tie_word_embeddings=False),
        lambda seed: vision_language("llava", seed),
    ],
    ids=["mixtral", "gpt_neox", "llava"],
)
def test_a_folder_arrives_as_transformers_would_load_it(build, tmp_path):
    new = build(1)
    assert saved(new, tmp_path).keys() != new.state_dict().keys()
    with weights_server(build(0)) as served:
        served.client.push_weights(tmp_path)
        assert holds(served.model, snapshot(new))
        served.client.verify_weights(tmp_path)


def test_experts_that_a_checkpoint_holds_transposed_are_told_by_their_shape(tmp_path):
    new = snapshot(vision_language("qwen3_vl_moe", 1))
    turned = {k: v.mT.contiguous() if ".experts." in k else v for k, v in new.items()}
    for tensors in (new, turned):
        save_file(tensors, tmp_path / "model.safetensors")
        with weights_server(vision_language("qwen3_vl_moe", 0)) as served:
            served.client.push_weights(tmp_path)
            assert holds(served.model, new)
            served.client.verify_weights(tmp_path)


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_a_vision_language_model_syncs_from_the_whole_or_its_language_model(family):
    whole = vision_language(family, 1)
    language = train(transformers.AutoModelForCausalLM.from_config(whole.config.text_config), 2)
    with weights_server(vision_language(family, 0)) as served:
        served.client.push_weights(whole)
        served.client.verify_weights(whole)
        served.client.push_weights(language)
        served.client.verify_weights(language)
        whole.get_decoder().load_state_dict(language.model.state_dict())
        whole.lm_head.load_state_dict(language.lm_head.state_dict())
        assert holds(served.model, snapshot(whole))

        state = snapshot(whole)
        del state[next(name for name in state if "vision" in name)]
        for lacking in (state, language.model):
            with pytest.raises(InvalidRequestError, match="lacks 1 of"):
                served.client.push_weights(lacking)

        trainer = lora_model(language, target_modules=["q_proj"], alpha_pattern={"q_proj": 1})
        assert served.client.push_weights(trainer, adapter="a").adapter == "a"
        served.client.verify_weights(trainer, adapter="a")
        (module,) = served.commits.policies["a"].lora.factors
        assert whole.get_submodule(module) is whole.get_decoder().layers[0].self_attn.q_proj
        reason = why_not_adapter(lora_model(whole, target_modules=["q_proj"]))
        assert "outside the language model" in reason
