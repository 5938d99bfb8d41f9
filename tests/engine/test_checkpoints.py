"""What a checkpoint says about its ends, its text, its context and its head."""

import json
from importlib.resources import files

import pytest
import torch
import transformers

from rollout_client.testing import RolloutServer
from rollout_grpc.core.errors import StartupError
from tests.support.engines import SteppedEngine
from tests.support.models import (
    END_OF_TURN,
    oracle_logprobs,
    save_checkpoint,
    sentencepiece_tokenizer,
    tiny_model,
)

CHAT = [{"role": "user", "content": "the boat"}]


def ends_of(folder):
    engine = SteppedEngine(folder)
    calls = {end: engine.start([1], script=((end, 5),), ignore_eos=False) for end in range(6, 300)}
    engine.finish()
    return {end for end, call in calls.items() if len(call.token_ids) == 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_tokenizers_end_and_the_generation_configs_all_stop_a_sample(tmp_path, encoding):
    save_checkpoint(tiny_model(eos_token_id=7), tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [290, 291]}', encoding)
    assert ends_of(tmp_path) == {END_OF_TURN, 290, 291}


def test_the_models_config_gives_the_end_where_nothing_else_does(tmp_path):
    tiny_model(eos_token_id=7).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true}')
    assert ends_of(tmp_path) == {7}


@pytest.mark.parametrize("text", ['{"eos_token_id": [290,]}', '{"eos_token_id": "290"}', ""])
def test_a_damaged_generation_config_is_refused(tmp_path, text):
    save_checkpoint(tiny_model(), tmp_path)
    (tmp_path / "generation_config.json").write_text(text)
    with pytest.raises(StartupError, match=r"generation.config"):
        SteppedEngine(tmp_path)


def test_a_name_that_transformers_does_not_know_is_called_so(tmp_path):
    model = tiny_model()
    model.config.hidden_act = "SILU"
    with pytest.raises(StartupError, match="name 'SILU' is missing or unknown"):
        SteppedEngine(save_checkpoint(model, tmp_path))


def test_a_completion_keeps_its_first_space_and_a_chat_reply_gains_none(tmp_path):
    openai = pytest.importorskip("openai")
    tokenizer = sentencepiece_tokenizer()
    reply = tokenizer.convert_tokens_to_ids(["▁is", "▁red"])
    folder = save_checkpoint(tiny_model(), tmp_path, tokenizer)
    with RolloutServer(folder, script=[reply] * 7, http=True) as server:
        generate = server.client.generate
        assert generate("the boat")[0].text == " is red"
        assert generate(tokenizer.encode("the boat"))[0].text == " is red"
        (stopped,) = generate("the boat", stop=" is")
        assert (stopped.text, len(stopped.token_ids)) == ("", 1)
        assert generate(CHAT)[0].text == "is red"

        transport = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(
            base_url=f"{server.http_url}/v1", api_key="-", http_client=transport
        ) as api:
            echoed = api.completions.create(model=folder, prompt="the boat", echo=True)
            assert echoed.choices[0].text == "the boat is red"
            chat = api.chat.completions.create
            assert chat(model=folder, messages=CHAT).choices[0].message.content == "is red"
            begun = [*CHAT, {"role": "assistant", "content": "the boat"}]
            options = {"continue_final_message": True, "add_generation_prompt": False}
            continued = chat(model=folder, messages=begun, extra_body=options)
            assert continued.choices[0].message.content == " is red"


@pytest.mark.parametrize("with_hf_files", [False, True])
def test_a_mistral_tokenizer_chats_and_stops(tmp_path, with_hf_files):
    pytest.importorskip("mistral_common")
    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())
    tekken["vocab"] = tekken["vocab"][:270]
    tekken["config"].update(
        num_vocab_tokens=270, default_vocab_size=300, default_num_special_tokens=30
    )
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    tiny_model("mistral", eos_token_id=None).save_pretrained(tmp_path)
    mistrals = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert type(mistrals).__name__ == "MistralCommonBackend"
    if with_hf_files:
        specials = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
        hf = transformers.AutoTokenizer.from_pretrained(tmp_path, mistral_format=False, **specials)
        hf.save_pretrained(tmp_path)

    reply = [*mistrals.encode("is red", add_special_tokens=False), mistrals.eos_token_id, 40]
    with RolloutServer(str(tmp_path), script=[reply] * 2) as server:
        (chat,) = server.client.generate(CHAT, return_prompt_token_ids=True)
        (text,) = server.client.generate("the boat", stop=" r", return_prompt_token_ids=True)
    assert list(chat.prompt_token_ids) == mistrals.apply_chat_template(CHAT)["input_ids"]
    assert list(text.prompt_token_ids) == mistrals.encode("the boat")
    assert (chat.text, text.text) == ("is red", "is")


@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
@pytest.mark.parametrize(
    "task", ["SequenceClassification", "TokenClassification", "QuestionAnswering"]
)
def test_a_head_for_another_task_is_refused(tmp_path, task, named):
    model = getattr(transformers, f"LlamaFor{task}")(tiny_model().config)
    save_checkpoint(model, tmp_path)
    if not named:
        model.config.architectures = None
        model.config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="not trained to predict the next token"):
        SteppedEngine(tmp_path)


def test_a_language_model_with_a_value_head_is_served_and_the_head_is_named(tmp_path):
    model = tiny_model()
    model.score = torch.nn.Linear(48, 1, bias=False)
    engine = SteppedEngine(save_checkpoint(model, tmp_path))
    assert any("'score.weight'" in line for line in engine.lines)


def scaled(kind, **rope):
    parameters = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **rope}
    return tiny_model(max_position_embeddings=64, rope_parameters=parameters)


@pytest.mark.parametrize("runner", ["flat", "native"])
@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_scaling_extends_the_context(tmp_path, kind, runner):
    model, prompt = scaled(kind), list(range(200))
    folder = save_checkpoint(model, tmp_path)
    call = SteppedEngine(folder, max_model_len=256, runner=runner).generate(prompt)
    assert len(call.token_ids) == 56
    assert call.logprobs == pytest.approx(oracle_logprobs(model, prompt, call.token_ids), abs=2e-4)
    with pytest.raises(StartupError, match="has 256 positions"):
        SteppedEngine(folder, max_model_len=257)


def test_dynamic_rope_scaling_is_refused_beyond_the_stated_context(tmp_path):
    with pytest.raises(StartupError, match=r"dynamic rope scaling.*linear or yarn"):
        SteppedEngine(save_checkpoint(scaled("dynamic"), tmp_path), max_model_len=256)
