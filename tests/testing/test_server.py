"""`make_rollout_server`, and the helpers that go with it."""

import gc
import socket
import threading

import peft
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout_client import InvalidRequestError, PreconditionError, RolloutClient, RolloutError
from rollout_client.testing import RolloutServer, assert_serves, tiny_chat_model, tool_call
from rollout_grpc.core.errors import StartupError
from tests.support.models import oracle_logprobs, tiny_model
from tests.support.servers import wait_until

QUESTION = [{"role": "user", "content": "What is 3 + 4?"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def chat_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def ids_of(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def test_each_call_gives_a_server_of_its_own(make_rollout_server, folder, chat_model):
    first, second = make_rollout_server(folder, max_model_len=64), make_rollout_server(chat_model)
    assert [server.client.info().max_model_len for server in (first, second)] == [64, 4096]
    texts = [s.client.generate(QUESTION, max_tokens=8, seed=1)[0].text for s in (first, second)]
    assert texts[0] == texts[1] != ""


def test_a_server_neither_heeds_nor_changes_the_tests_surroundings(
    make_rollout_server, chat_model, monkeypatch
):
    monkeypatch.setenv("ROLLOUT_TLS_CA", "of/another/server.pem")
    state = torch.get_rng_state()
    server = make_rollout_server(chat_model)
    server.client.generate(QUESTION, max_tokens=2)
    assert_serves(server, chat_model)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_object_is_copied_and_needs_no_tokenizer(make_rollout_server):
    model = tiny_model()
    server = make_rollout_server(model)
    (sample,) = server.client.generate([1, 2, 3], max_tokens=4, ignore_eos=True)
    expected = oracle_logprobs(model, [1, 2, 3], sample.token_ids)
    assert sample.logprobs == pytest.approx(expected, abs=1e-4)
    assert_serves(server, model, policy_version=0)

    with torch.no_grad():
        model.model.norm.weight += 1
    with pytest.raises(AssertionError, match=r"1 of \d+ tensors differ \('model.norm.weight'\)"):
        assert_serves(server, model)
    server.client.push_weights(model)
    assert_serves(server.address, model)
    with pytest.raises(AssertionError, match="version is 1, not 2"):
        assert_serves(server, model, policy_version=2)


def test_a_peft_model_is_served_merged_and_left_as_it_was(make_rollout_server, chat_model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(chat_model, config)
    (sample,) = make_rollout_server(adapted, script=[[5, 6, 7]]).client.generate([1, 2])
    assert sample.logprobs == pytest.approx(oracle_logprobs(adapted, [1, 2], [5, 6, 7]), abs=1e-4)
    assert any("lora_A" in name for name in adapted.state_dict())


def test_a_script_is_replayed_in_order_with_true_logprobs(
    make_rollout_server, folder, chat_model, tokenizer
):
    script = [tool_call("add", a=3, b=4), "It is 7 ✓", [9, 8]]
    client = make_rollout_server(folder, script=script).client
    with pytest.raises(InvalidRequestError):
        client.generate([100_000])
    samples = [*client.generate(QUESTION, temperature=0.5), *client.generate(QUESTION, n=2)]

    prompt = ids_of(tokenizer, QUESTION)
    call, answer, exact = (list(sample.token_ids) for sample in samples)
    assert tokenizer.parse_response(call, prefix=prompt)["tool_calls"] == script[0]["tool_calls"]
    assert tokenizer.decode(answer) == "It is 7 ✓<|im_end|>"
    assert exact == [9, 8]
    for sample, temperature in zip(samples, (0.5, 1, 1), strict=True):
        expected = oracle_logprobs(chat_model, prompt, sample.token_ids, temperature)
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)
        assert sample.finish_reason == "stop"


def test_every_conversation_can_have_the_whole_script(make_rollout_server, folder):
    server = make_rollout_server(folder, script=["one", "two"], per_conversation=True)

    def turn(chat):
        (text,) = {sample.text for sample in server.client.generate(chat, n=2)}
        return [*chat, {"role": "assistant", "content": text}, {"role": "user", "content": "On."}]

    first = turn(turn(QUESTION))
    assert [message["content"] for message in first[1::2]] == ["one", "two"]
    assert turn(QUESTION)[1]["content"] == "one"
    assert turn([{"role": "user", "content": "Other"}])[1]["content"] == "one"
    with pytest.raises(PreconditionError, match="a conversation reached turn 3"):
        turn(first)
    assert "ran out" in server.take_overrun()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"script": "Hello"}, TypeError, "list of completions"),
        ({"script": [1, 2]}, TypeError, r"script\[0\] must be text"),
        ({"script": ["a", []]}, ValueError, r"script\[1\] has no tokens"),
        ({"per_conversation": True}, ValueError, "there is none"),
        ({"max_model_len": 5000}, StartupError, "4096 positions"),
        ({"max_model_len": 0}, ValueError, "max_model_len must be at least 2"),
        ({"kv_cache_tokens": 1e4}, ValueError, "kv_cache_tokens must be a whole number"),
    ],
)
def test_a_bad_option_is_refused_by_name(make_rollout_server, folder, options, error, words):
    threads = set(threading.enumerate())
    with pytest.raises(error, match=words):
        make_rollout_server(folder, **options)
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_a_tool_call_needs_a_template_that_writes_one(make_rollout_server, model_folder):
    with pytest.raises(ValueError, match=r"cannot write script\[0\]"):
        make_rollout_server(model_folder, script=[tool_call("add")])


def test_nothing_is_left_behind_even_with_a_call_open(folder, chat_model, caplog):
    gc.collect()  # asyncio logs an error for each unfinished task that an earlier test has left.
    caplog.clear()
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    with RolloutServer(chat_model) as server, RolloutClient(server.address, retries=0) as client:
        client.push_weights(chat_model)
        stream = client.stream([1], max_tokens=4000, ignore_eos=True)
        next(stream)
        server.close()
        with pytest.raises(RolloutError):
            list(stream)
    wait_until(lambda: set(threading.enumerate()) <= threads)
    assert set(psutil.Process().children()) <= children
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(server.address.rpartition(":")[2])))
    errors = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    # Older releases of gRPC log this whenever two event loops are woken for one event.
    assert [error for error in errors if "PollerCompletionQueue" not in error] == []


def test_the_tiny_model_follows_its_seed_alone(folder, chat_model, tmp_path):
    state = torch.get_rng_state()
    same, other = (tiny_chat_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    heads = [AutoModelForCausalLM.from_pretrained(path).lm_head.weight for path in (same, other)]
    assert [torch.equal(head, chat_model.lm_head.weight) for head in heads] == [True, False]


def test_trl_accepts_the_tiny_models_tool_calls(tokenizer):
    utils = pytest.importorskip("trl.chat_template_utils")
    assert utils.supports_tool_calling(tokenizer)
    assert utils.is_chat_template_prefix_preserving(tokenizer)
    message = tool_call("add", a=3, b="é") | {"content": "Let me see."}
    message["tool_calls"] *= 2
    prompt = ids_of(tokenizer, QUESTION)
    whole = tokenizer.apply_chat_template([*QUESTION, message], return_dict=False)
    assert utils.parse_response(tokenizer, whole[len(prompt) : -1], prompt) == message
