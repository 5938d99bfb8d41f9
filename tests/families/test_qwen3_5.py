"""Qwen3.5 as it is published: a hybrid with a vision tower, and a draft head that is not used."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollout_client import RolloutClient
from rollout_grpc.core.weights import DType
from rollout_grpc.embedded import EmbeddedServer, EngineOptions
from tests.support.vision import oracle_image_logprobs, processed, save_vlm, square, tiny_vlm
from tests.support.weights import assert_serves, lora_model, train

RED, TALL = square("red"), square("green", (20, 70))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder, (model, processor) = tmp_path_factory.mktemp("qwen3_5"), tiny_vlm("qwen3_5")
    save_vlm(copy.deepcopy(model).bfloat16(), processor, folder)
    tensors = load_file(file := folder / "model.safetensors")
    tensors |= {name: x.float() for name, x in tensors.items() if name.endswith("A_log")}
    save_file(tensors | {"mtp.fc.weight": torch.ones(48, 96)}, file, {"format": "pt"})
    return str(folder), type(model).from_pretrained(folder, dtype=torch.float32), processor


@pytest.fixture(scope="module")
def client(published):
    options = {"dtype": DType.FLOAT32, "device": "cpu", "threads": 1, "max_step_tokens": 13}
    server = EmbeddedServer(EngineOptions(model=published[0], kv_cache_tokens=4096, **options))
    with RolloutClient(server.address, timeout=60) as client:
        yield client
    server.close()


def test_each_turn_adds_an_image_and_reads_nothing_again(client, published):
    _, model, processor = published
    assert (client.info().runner, client.info().accepts_images) == ("flat", True)
    history, images = [], []
    for image in (RED, TALL, RED):
        turn = processed(processor, "Now look at <a><image></a>, and say what it is.", [image])
        prompt, images = history + turn["input_ids"][0].tolist(), [*images, image]
        group = client.generate(prompt, images=images, n=2, max_tokens=4, seed=0, ignore_eos=True)
        ids = torch.tensor([prompt])
        inputs = dict(processor.image_processor(images, return_tensors="pt"), input_ids=ids)
        inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).long()
        for sample in group:
            right = oracle_image_logprobs(model, inputs, list(sample.token_ids))
            assert sample.logprobs == pytest.approx(right, abs=2e-4)
        assert group[0].cached_prompt_tokens == max(0, len(history) - 1)
        history = prompt + list(group[0].token_ids)


def test_it_takes_weights_and_adapters_from_a_trainer_of_its_text_alone(client, published):
    folder, model, _ = published
    text = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert not hasattr(text.model, "visual")
    client.push_weights(train(text, seed=1))
    assert_serves(client, text)
    client.push_weights(tuned := lora_model(text, seed=2), adapter="tuned")
    assert_serves(client, tuned, adapter="tuned")
    client.push_weights(folder)
    assert_serves(client, model)
