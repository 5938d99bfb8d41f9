"""Samples as messages, and tokens as text."""

import contextlib
import json

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollout_client.testing import RolloutServer
from rollout_grpc.tokenization.token_text import TokenText
from tests.support.chat_templates import real_chat_template
from tests.support.http import http_client
from tests.support.models import tiny_model

TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}
CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
CALLED = ("f", {"a": 1})
CASES = [
    (f"Wait. {CALL}{CALL}", TOOLS, "Wait. ", [CALLED] * 2, "tool_calls"),
    (CALL * 2, TOOLS | {"parallel_tool_calls": False}, "", [CALLED], "tool_calls"),
    (CALL, {}, CALL, [], "stop"),
    ("é <tool_call>{oops}</tool_call> on", TOOLS, "é <tool_call>{oops}</tool_call> on", [], "stop"),
    ('<tool_call>{"a": 1}</tool_call>', TOOLS, '<tool_call>{"a": 1}</tool_call>', [], "stop"),
    (f"So {CALL}", TOOLS | {"max_tokens": 8}, 'So <tool_call>{"na', [], "length"),
    (f"{CALL}one, two", TOOLS | {"stop": ", t"}, "one", [CALLED], "tool_calls"),
    ("a<|pad|>b", TOOLS, "ab", [], "stop"),
]


def ask(http, **options):
    """Content, reasoning, calls and the finish reason, which streaming must not change."""
    body = {"messages": [{"role": "user", "content": "?"}]} | options
    reply = http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    lines = http.post("/v1/chat/completions", json=body | {"stream": True}).text.split("data: ")
    streamed = [json.loads(line)["choices"][0] for line in lines[1:-1]]
    results = []
    for choices, key in ((reply.json()["choices"], "message"), (streamed, "delta")):
        parts = [choice[key] for choice in choices]
        texts = ["".join(p.get(k) or "" for p in parts) for k in ("content", "reasoning_content")]
        functions = [call["function"] for part in parts for call in part.get("tool_calls", ())]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        results.append((*texts, calls, choices[-1]["finish_reason"]))
    assert results[0] == results[1]
    return results[0]


def test_calls_are_parsed_and_nothing_else_is_lost(chat_folder):
    script = [case[0] for case in CASES for _ in range(2)]
    server = RolloutServer(chat_folder, script=script, http=True, portable=False)
    with server, http_client(server.http_url) as http:
        for _, options, content, calls, reason in CASES:
            assert ask(http, **options) == (content, "", calls, reason)


@pytest.fixture
def without_template(chat_folder):
    tokenizer = AutoTokenizer.from_pretrained(chat_folder)
    tokenizer.response_template = None
    tokenizer.init_kwargs.pop("response_template", None)
    return tokenizer


@contextlib.contextmanager
def qwen(tokenizer, template, *script):
    """`ask` takes each sample twice."""
    tokenizer.chat_template = real_chat_template(template)
    script = [sample for sample in script for _ in range(2)]
    model = tiny_model("qwen3_moe", max_position_embeddings=2048)
    server = RolloutServer(model, tokenizer=tokenizer, script=script, http=True)
    with server, http_client(server.http_url) as http:
        yield http


def test_reasoning_is_kept_apart_from_calls_and_from_broken_calls(without_template):
    broken = ["<tool_call>{oops}</tool_call>", '<tool_call>\n{"name": "f", "arg']
    sound = f"<think>\nHm, so.\n</think>\n\nI will ask.\n{CALL}"
    script = [sound, *(f"<think>x</think>{call}" for call in broken)]
    with qwen(without_template, "qwen3", *script) as http:
        assert ask(http, **TOOLS) == ("I will ask.", "Hm, so.", [CALLED], "tool_calls")
        for call in broken:
            assert ask(http, **TOOLS) == (call, "x", [], "stop")


def test_the_chat_template_decides_the_format_of_calls(without_template):
    call = "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</tool_call>"
    cut = call.partition("</parameter>")[0].rstrip()
    with qwen(without_template, "qwen3_coder", call, cut) as http:
        assert ask(http, **TOOLS) == ("", "", [("f", {"a": "b"})], "tool_calls")
        assert ask(http, **TOOLS) == (cut, "", [], "stop")


def test_a_reply_can_be_sent_back_whatever_its_arguments(without_template):
    sample = '<think>Hm.</think><tool_call>{"name": "f", "arguments": "boats"}</tool_call>'
    with qwen(without_template, "qwen3", sample, "7") as http:
        chat = [{"role": "user", "content": "?"}]
        reply = http.post("/v1/chat/completions", json={"messages": chat} | TOOLS)
        message = reply.json()["choices"][0]["message"]
        chat += [message, {"role": "tool", "content": "7"}]
        function = message["tool_calls"][0]["function"]
        for arguments in (function["arguments"], '{"kind": "boats'):
            function["arguments"] = arguments
            body = {"messages": chat, "return_token_ids": True} | TOOLS
            reply = http.post("/v1/chat/completions", json=body)
            assert reply.status_code == 200, reply.text
            assert "boats" in without_template.decode(reply.json()["prompt_token_ids"])
        assert message["reasoning"] == message["reasoning_content"] == "Hm."


def test_a_continued_message_keeps_the_space_before_its_next_word(without_template):
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is"}]
    model = tiny_model("qwen3")
    server = RolloutServer(model, tokenizer=without_template, script=[" 7."] * 4, http=True)
    with server, http_client(server.http_url) as http:
        assert ask(http, **TOOLS, messages=chat, continue_final_message=True)[0] == " 7."
        assert ask(http, **TOOLS)[0] == "7."


def test_tools_are_refused_where_calls_could_not_be_read(without_template):
    without_template.chat_template = without_template.chat_template.replace("tool_call>", "call>")
    server = RolloutServer(tiny_model("qwen3"), tokenizer=without_template, http=True)
    with server, http_client(server.http_url) as http:
        body = {"messages": [{"role": "user", "content": "?"}]} | TOOLS
        assert http.post("/v1/chat/completions", json=body).json()["error"]["param"] == "tools"


def test_a_sentencepiece_token_keeps_its_space_and_its_byte():
    backend = Tokenizer(models.BPE({"a": 0, "▁b": 1, "<0xE2>": 2}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    token_text = TokenText(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert [token_text.text(token) for token in range(4)] == [
        "a",
        " b",
        r"bytes:\xe2",
        "token_id:3",
    ]
    assert [token_text.raw(token) for token in range(4)] == [b"a", b" b", b"\xe2", b""]
