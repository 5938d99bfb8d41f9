"""Modules whose tensors are not yet what a server holds, and tensors that change meanwhile."""

import threading
from itertools import product

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollout_client import ConflictError, InvalidRequestError
from tests.support.models import oracle_logprobs, tiny_model
from tests.support.weights import holds, lora_model, snapshot, train, weights_server

TOKENS = ([1, 2, 3], [4, 5, 6, 7])
LORA = {"r": 4, "target_modules": ["q_proj", "embed_tokens"]}
METHODS = {
    "tied-lora": peft.LoraConfig(**LORA, ensure_weight_tying=True),
    "tied-copy": peft.LoraConfig(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "tokens": peft.LoraConfig(trainable_token_indices=[2, 5]),
    "ia3": peft.IA3Config(),
    "loha": peft.LoHaConfig(target_modules=["q_proj"]),
    "vera": peft.VeraConfig(r=4),
}


def assert_computes_like(served, model):
    expected = oracle_logprobs(model, *TOKENS)
    assert oracle_logprobs(served.model, *TOKENS) == pytest.approx(expected, abs=1e-4)
    assert oracle_logprobs(tiny_model(), *TOKENS) != pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_peft_model_is_pushed_merged_while_it_has_gradients(method, served):
    model = train(peft.get_peft_model(tiny_model(), METHODS[method]).eval(), seed=1)
    model(torch.tensor(TOKENS[:1])).logits.sum().backward()
    before = snapshot(model)
    served.client.push_weights(model)
    assert_computes_like(served, model)
    assert holds(model, before)


def test_tied_tensors_that_an_adapter_has_parted_are_refused(served):
    with pytest.raises(InvalidRequestError, match="served model ties them"):
        served.client.push_weights(lora_model(tiny_model(), **LORA))


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"load_in_4bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}],
    ids=["4bit", "nested"],
)
def test_a_quantised_model_is_pushed_as_it_computes(options, with_lora, tmp_path):
    """Inference on some CPUs repacks layers of these sizes."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_attention_heads": 2}
    tiny_model(**sizes).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **options)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    if with_lora:
        model = train(peft.get_peft_model(model, peft.LoraConfig(r=4)), seed=1)
    with weights_server(tiny_model(**sizes)) as served:
        served.client.push_weights(model)
        assert_computes_like(served, model.train())
        before = snapshot(served.model)
        oracle_logprobs(model.eval(), *TOKENS)
        served.client.push_weights(model)
        # The repacking rounds the scales to bfloat16.
        torch.testing.assert_close(snapshot(served.model), before, atol=0.01, rtol=0)


def test_an_8_bit_model_is_pushed_as_its_rounded_weights(served, model_folder):
    config = BitsAndBytesConfig(load_in_8bit=True)
    served.client.push_weights(
        AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=config)
    )
    ours, exact = (m.model.layers[0].mlp.up_proj.weight for m in (served.model, tiny_model()))
    assert 0 < (ours - exact).abs().max() < exact.abs().max() / 127


@pytest.mark.parametrize(
    ("source", "fused"),
    [*product(["module", "state", "merged", "adapter"], [False, True]), ("parameters", False)],
)
def test_a_step_on_another_thread_during_a_push_commits_nothing(source, fused, served):
    model = tiny_model(seed=1)
    model = lora_model(model) if source in ("merged", "adapter") else model
    model(torch.tensor(TOKENS[:1])).logits.sum().backward()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=fused)
    stepping, read = threading.Thread(target=optimizer.step), []

    def progress(*_):
        read.append(1)
        if len(read) == 5:
            stepping.start()
            stepping.join()

    tensors = {"state": model.state_dict(), "parameters": model.named_parameters()}.get(
        source, model
    )
    adapter = "policy" if source == "adapter" else None
    with pytest.raises(ConflictError, match="changed while the weights were being read"):
        served.client.push_weights(tensors, adapter=adapter, progress=progress)
    assert holds(served.model, snapshot(tiny_model()))
    assert served.commits.version == 0
