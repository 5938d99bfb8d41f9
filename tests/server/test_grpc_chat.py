"""Chats with tools, template options and formats over gRPC."""

import json

import pytest

from rollout_client import InvalidRequestError, join_samples
from rollout_client.testing import RolloutServer
from tests.support import vision
from tests.support.http import http_client
from tests.support.models import oracle_logprobs, tiny_model
from tests.tokenization.test_reply_grammar import ANSWER, tool
from tests.tokenization.test_reply_parser import QUESTION, codec_for

TOKENIZER = codec_for("qwen3").tokenizer
TOOLS = [tool("count", ANSWER, strict=True)]
ENDS = TOKENIZER.convert_tokens_to_ids(["<|im_end|>", "</s>"])
THINK, ENOUGH = TOKENIZER.convert_tokens_to_ids(["<think>", "</think>"])
BRIEF = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def qwen():
    return tiny_model("qwen3", max_position_embeddings=2048, eos_token_id=ENDS)


@pytest.fixture(scope="module")
def served(qwen):
    with RolloutServer(qwen, tokenizer=TOKENIZER, http=True) as server:
        yield server


@pytest.fixture
def client(served):
    return served.client


def test_a_random_model_reasons_calls_a_tool_and_reads_the_result(client, qwen):
    options = {"tools": TOOLS, "tool_choice": "count", "seed": 0, "n": 3}
    options |= {"logit_bias": {THINK: 50, ENOUGH: 3}, "return_prompt_token_ids": True}
    samples = client.generate(QUESTION, return_raw_logprobs=True, **options)
    streamed = join_samples(client.stream(QUESTION, **options))
    for sample, same in zip(samples, streamed, strict=True):
        ((name, arguments),) = ((call.name, call.arguments) for call in sample.tool_calls)
        assert (name, sample.content, sample.finish_reason) == ("count", "", "stop")
        assert 0 <= json.loads(arguments)["n"] <= 99
        assert (same.reasoning, same.tool_calls[0].arguments) == (sample.reasoning, arguments)
        right = oracle_logprobs(qwen, sample.prompt_token_ids, sample.token_ids)
        assert sample.raw_logprobs == pytest.approx(right, abs=1e-3)
    assert any(sample.reasoning for sample in samples)

    result = {"role": "tool", "content": "seven", "tool_call_id": sample.tool_calls[0].id}
    (turn,) = client.generate([*QUESTION, sample.message, result], **options | {"n": 1})
    prompt = TOKENIZER.decode(turn.prompt_token_ids)
    assert all(part in prompt for part in (sample.reasoning, arguments, "seven"))


CALL = {"id": "a", "type": "function", "function": {"name": "count", "arguments": '{"n": 1}'}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "a", "name": "count"},
]


@pytest.mark.parametrize(
    ("chat", "options"),
    [
        (HISTORY, {"tools": [tool("count", ANSWER)]}),
        (HISTORY, {}),
        (QUESTION, BRIEF),
        (QUESTION, {"add_generation_prompt": False}),
        ([*QUESTION, {"role": "assistant", "content": "It is"}], {"continue_final_message": True}),
    ],
)
def test_a_chat_is_rendered_as_over_http(client, served, chat, options):
    (sample,) = client.generate(chat, max_tokens=1, return_prompt_token_ids=True, **options)
    body = {"messages": chat, "max_tokens": 1, "return_token_ids": True} | options
    with http_client(served.http_url) as http:
        reply = http.post("/v1/chat/completions", json=body).json()
    assert list(sample.prompt_token_ids) == reply["prompt_token_ids"]


def test_the_answer_follows_its_format_after_free_reasoning(client):
    options = {"choices": ["yes", "no"], "seed": 0, "logit_bias": {THINK: 50, ENOUGH: 2}}
    (sample,) = client.generate(QUESTION, parse_reply=True, **options)
    assert (sample.content in ("yes", "no"), bool(sample.reasoning)) == (True, True)
    (brief,) = client.generate(QUESTION, **options | BRIEF)
    assert (brief.text in ("yes", "no"), brief.content) == (True, None)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tools": [{"name": "count"}]}, "tools[0]"),
        ({"tools": TOOLS, "tool_choice": "other"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": "[]"}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools"),
    ],
)
def test_a_wrong_option_is_named(client, options, field):
    with pytest.raises(InvalidRequestError) as refusal:
        client.generate(QUESTION, max_tokens=1, **options)
    assert refusal.value.field == field


def test_texts_and_images_come_in_any_order_with_or_without_a_format():
    model, processor = vision.tiny_vlm("llava")
    images = [vision.square("red"), vision.square("blue")]
    parts = [{"type": "text", "text": text} for text in ("Is ", " like ", "?")]
    parts[1:2] = [{"type": "image"}, parts[1], {"type": "image"}]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = vision.processed(processor, text, images)
    options = {"images": images, "return_prompt_token_ids": True, "return_raw_logprobs": True}
    with RolloutServer(model, tokenizer=processor) as server:
        for more in ({"max_tokens": 3}, {"choices": ["yes", "no"]}):
            (sample,) = server.client.generate(chat, **options, **more)
            assert list(sample.prompt_token_ids) == inputs["input_ids"][0].tolist()
            right = vision.oracle_image_logprobs(model, inputs, list(sample.token_ids))
            assert sample.raw_logprobs == pytest.approx(right, abs=1e-3)
    assert sample.text in ("yes", "no")
