"""The ways in which people hold the model that they train."""

from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollout_client.training.servers import Servers
from rollout_client.trl import GRPOTrainer
from tests.support.models import tiny_model, tiny_moe
from tests.support.weights import assert_serves, lora_model
from tests.trl import parts
from tests.trl.parts import GAP, low_ids, make_trainer, prompts, steps

pytestmark = pytest.mark.usefixtures("forked_workers")

LORA = {"r": 4, "target_modules": "all-linear"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_model_loaded_from_an_adapters_folder_trains(kind, model_folder, tmp_path):
    folder = str(tmp_path / "adapter")
    lora_model(AutoModelForCausalLM.from_pretrained(model_folder)).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.set_adapter("default")
    trainer = make_trainer(kind, model, tmp_path)
    parts.train_and_compare(trainer)
    assert trainer.rollout_adapter == "trl-policy"


@pytest.mark.parametrize(("kind", "merged"), [("sync", True), ("async", False)])
def test_qlora_trains_on_the_base_that_the_trainer_computes_with(kind, merged, tmp_path):
    # These sizes are among those that bitsandbytes repacks for inference on a CPU.
    base = tiny_model(hidden_size=64, intermediate_size=128, head_dim=32, num_attention_heads=2)
    base.save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=BitsAndBytesConfig(**NF4)
    )
    trainer = make_trainer(kind, model, tmp_path, peft.LoraConfig(**LORA), merge_lora=merged)
    parts.train_and_compare(trainer)
    assert trainer.model.get_base_model().model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert trainer.rollout_adapter == ("" if merged else "trl-policy")


def test_qlora_trains_from_a_name_and_a_quantization_config(model_folder, address, tmp_path):
    args = parts.grpo_config(tmp_path, rollout_server=address, max_steps=3, learning_rate=0.01)
    options = {
        "quantization_config": BitsAndBytesConfig(**NF4),
        "peft_config": peft.LoraConfig(**LORA),
    }
    parts.train_and_compare(GRPOTrainer(model_folder, low_ids, args, prompts(), **options))


@pytest.mark.parametrize("how", ["config", "object"])
def test_a_compiled_model_trains(how, tmp_path):
    model, graphs = tiny_model(num_hidden_layers=1), torch._dynamo.utils.counters["stats"]
    torch.compiler.reset()
    before = graphs["unique_graphs"]
    if how == "config":
        options = {"torch_compile": True, "torch_compile_backend": "eager"}
    else:
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
        model, options = torch.compile(model, backend="eager"), {}
    trainer = make_trainer("sync", model, tmp_path, gradient_checkpointing=False, **options)
    parts.train_and_compare(trainer)
    assert graphs["unique_graphs"] > before


def test_lora_on_routed_experts_is_merged(tmp_path):
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=experts)
    parts.train_and_compare(make_trainer("sync", tiny_moe(), tmp_path, lora))


def test_an_evaluation_follows_a_model_that_was_replaced(model_folder, address, tmp_path):
    lora = peft.LoraConfig(**LORA)
    trainer = make_trainer("sync", model_folder, tmp_path, lora, rollout_server=address)
    trainer.train()
    trainer.model = trainer.model_wrapped = trainer.model.merge_and_unload()
    trainer.evaluate(prompts(2))
    assert trainer.state.log_history[-1][f"eval_{GAP}"] < 1e-3


def test_prompt_learning_is_refused(model_folder, tmp_path):
    virtual = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="virtual tokens"):
        make_trainer("sync", model_folder, tmp_path, virtual)


def test_a_hybrid_model_is_sent_to_the_trainer_that_can_train_it(tmp_path):
    def hybrid():
        return tiny_model("lfm2", layer_types=["conv", "full_attention"])

    with pytest.raises(ValueError, match=r"'conv' layers.*Triton.*GRPOTrainer trains"):
        make_trainer("async", hybrid(), tmp_path)
    trainer = make_trainer("sync", hybrid(), tmp_path)
    parts.train_and_compare(trainer)
    assert [step[GAP] < 1e-3 for step in steps(trainer)] == [True] * 3


@pytest.mark.parametrize(
    ("family", "layer", "sizes"),
    [
        ("lfm2", "conv", {"layer_types": ["conv", "full_attention"]}),
        ("jamba", "linear_attention", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    ],
)
def test_a_student_whose_packed_samples_would_meet_is_refused(
    family, layer, sizes, model_folder, tmp_path
):
    model = tiny_model(family, **sizes)
    rows, positions = torch.tensor([[1, 2, 4, 5], [7, 8, 4, 5]]), torch.tensor([[0, 1, 0, 1]] * 2)
    first, second = model(rows, position_ids=positions, use_cache=False).logits[:, 2:]
    assert not torch.allclose(first, second, atol=0.1)
    with pytest.raises(ValueError, match=f"has '{layer}' layers.*packs several samples"):
        make_trainer("distillation", model, tmp_path, teacher_servers=model_folder)


def test_a_sharded_server_starts_beside_a_trainer_on_a_numbered_device(
    model, model_folder, tmp_path, own_servers
):
    """The server refuses "cpu:0" here just as it does "cuda:0"."""
    args = parts.grpo_config(tmp_path, vllm_tensor_parallel_size=2)
    placed = replace(args._servers_config("float32", True), device=torch.device("cpu", 0))
    with Servers(placed) as servers:
        server = servers.start(model_folder, args._server_flags(), "server.log")
        assert_serves(server.client, model)
    assert "--tensor-parallel=2" in own_servers[-1].args
