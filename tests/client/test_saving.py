"""The served weights as a checkpoint."""

import asyncio
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rollout_client import ConflictError, InvalidRequestError, PreconditionError, saving
from rollout_client.testing import RolloutServer
from rollout_grpc.updates import export
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model, tiny_moe
from tests.support.vision import save_vlm, tiny_vlm
from tests.support.weights import holds, lora_model, snapshot


def assert_saved_alike(folder, expected):
    ours, theirs = (load_file(Path(f, "model.safetensors")) for f in (folder, expected))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name].to(ours[name].dtype)) for name in ours)


@pytest.fixture(scope="module")
def own(model_folder):
    with RolloutServer(model_folder) as server:
        yield server


def test_both_clients_save_a_checkpoint_with_its_tokenizer(connect, server, model, tmp_path):
    client, folder = connect(server.address), tmp_path / "new" / "è x"
    assert client.save_weights(folder) == client.info().policy_version
    assert holds(transformers.AutoModelForCausalLM.from_pretrained(folder), snapshot(model))
    chat = [{"role": "user", "content": "ab"}]
    (sample,) = client.generate(chat, max_tokens=1, return_prompt_token_ids=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert tuple(rendered) == sample.prompt_token_ids
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("make", [tiny_moe, lambda seed: tiny_model("gpt2", seed)])
def test_pushed_weights_are_saved_as_transformers_would_in_the_served_dtype(make, tmp_path):
    source = Path(save_checkpoint(make(0), tmp_path / "source"))
    (source / "training_args.json").write_text("{}")
    with RolloutServer(source, dtype="bfloat16") as server:
        shutil.rmtree(source)
        server.client.push_weights(make(1), policy_version=9)
        assert server.client.save_weights(tmp_path / "saved") == 9
    expected = Path(save_checkpoint(make(1), tmp_path / "expected"))
    assert_saved_alike(tmp_path / "saved", expected)
    assert {f.name for f in (tmp_path / "saved").iterdir()} == {f.name for f in expected.iterdir()}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert loaded.dtype == torch.bfloat16
    assert holds(loaded, snapshot(make(1)))


def test_a_vision_language_model_keeps_its_processor(tmp_path):
    model, processor = tiny_vlm("llava")
    source = save_vlm(model, processor, tmp_path / "source")
    with RolloutServer(source) as server:
        server.client.save_weights(tmp_path / "saved")
    assert_saved_alike(tmp_path / "saved", source)
    loaded = transformers.AutoProcessor.from_pretrained(tmp_path / "saved")
    assert loaded.image_processor.to_dict() == processor.image_processor.to_dict()
    assert loaded.chat_template == processor.chat_template


def test_an_adapter_is_saved_for_peft_with_each_modules_rank_and_scale(own, tmp_path):
    import peft

    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}, "use_rslora": True}
    trained, tokens = lora_model(tiny_model(), **patterns), ([1, 2, 3], [4, 5, 6])
    own.client.push_weights(trained, adapter="a", policy_version=4)
    assert own.client.save_weights(tmp_path, adapter="a") == 4
    loaded = peft.PeftModel.from_pretrained(tiny_model(), tmp_path)
    assert oracle_logprobs(loaded, *tokens) == pytest.approx(oracle_logprobs(trained, *tokens))
    own.client.verify_weights(tmp_path, adapter="a")


def test_an_update_meanwhile_saves_nothing(own, tmp_path, monkeypatch):
    batches = export.Export.batches

    async def overtaken(self):
        async for batch in batches(self):
            yield batch
            await asyncio.to_thread(own.client.push_weights, tiny_model(seed=1))

    monkeypatch.setattr(export, "_BATCH_BYTES", 50_000)
    monkeypatch.setattr(export.Export, "batches", overtaken)
    with pytest.raises(ConflictError, match="changed while"):
        own.client.save_weights(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_saved_is_refused_and_leaves_the_disk_as_it_was(own, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "notes").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes"):
        with pytest.raises(InvalidRequestError, match="not an empty folder"):
            own.client.save_weights(taken)
    with pytest.raises(InvalidRequestError, match="'other'"):
        own.client.save_weights(tmp_path / "saved", adapter="other")
    with monkeypatch.context() as patch:
        patch.setattr(saving.os, "fsync", full)
        with pytest.raises(PreconditionError, match="No space left"):
            own.client.save_weights(tmp_path / "saved")
    own.client.sleep(2)
    with pytest.raises(PreconditionError, match="no usable weights"):
        own.client.save_weights(tmp_path / "saved")
    own.client.push_weights(tiny_model())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
