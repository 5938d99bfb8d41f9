"""Any body gets a result or a 4xx in OpenAI's shape."""

import copy
import json
import random

import pytest

from rollout_grpc.core.limits import MAX_MESSAGES, MAX_TEXT_CHARACTERS
from rollout_grpc.server.http import json_parser

PNG = "data:image/png;base64,iVBORw0KGgo="
SAMPLING = {
    **{"n": 1, "max_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.0},
    **{"repetition_penalty": 1.1, "seed": 1, "stop": ["x"], "stop_token_ids": [3]},
    **{"ignore_eos": False, "prompt_logprobs": 1},
}
OPENAI = SAMPLING | {
    **{"model": "", "request_id": "r", "stream": False, "stream_options": {"include_usage": True}},
    **{"return_token_ids": True, "return_tokens_as_token_ids": False, "frequency_penalty": 0},
}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
VALID = {
    "/v1/completions": OPENAI | {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "best_of": 1},
    "/v1/chat/completions": OPENAI
    | {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "content": "b", "tool_call_id": "c"},
        ],
        "tools": [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "x"}}}}}],
        **{"tool_choice": "auto", "logprobs": True, "top_logprobs": 1},
        **{"chat_template_kwargs": {"x": 1}, "continue_final_message": False},
        "max_completion_tokens": 2,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "id": "r", "summary": [{"text": "a"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "b"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": True}],
        **{"tool_choice": {"type": "function", "name": "f"}, "instructions": "a", "stream": False},
        **{"text": {"format": {"type": "json_schema", "schema": {}}}, "metadata": {"a": "b"}},
        **{"reasoning": {"effort": "low"}, "top_logprobs": 1, "max_output_tokens": 2},
    },
    "/v1/messages": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "b"}],
            },
        ],
        **{"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "any"}},
        **{"system": "a", "stop_sequences": ["x"], "max_tokens": 2, "stream": False},
        **{"logit_bias": {"1": 1}, "bad_words": ["a"], "structured_outputs": {"regex": "a+"}},
    },
    "/tokenize": {"prompt": "a", "add_special_tokens": True, "return_token_strs": True},
    "/detokenize": {"tokens": [1, 2]},
    "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": SAMPLING | {"logprobs": 1}},
    "/abort_requests": {"request_ids": ["nobody"]},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "missing"},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
}
ODD = [
    *(None, True, False, 0, 1, -1, 2**31, 2**64, -(2**70), 10**400, 0.5, 1e-320, 1e308),
    *(float("nan"), float("inf"), "", " ", "é\n\0", "\ud800", '"\\ud800"', "{", "x" * 5000, PNG),
    *([], [[]], [None], [0], [-1], [2**40], [""], ["a", 1], [[1], "a"], {}, {"": None}),
    *({"type": "image_url"}, {"type": "image_url", "image_url": {"url": PNG}}, {"chat": 1}),
    json.loads("[" * 150 + "]" * 150),
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def check(reply):
    assert reply.status_code in (200, 400, 403, 404), reply.text
    if reply.status_code != 200:
        error = reply.json()["error"]
        assert set(error) == {"message", "type", "param", "code"}
        assert 0 < len(error["message"]) < 2100
    elif reply.text.startswith("data:"):
        assert reply.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("path", VALID)
def test_a_mutated_body_never_gets_a_5xx(served, path):
    rng, statuses = random.Random(path), set()
    for _ in range(4 * len(list(places(VALID[path]))) + 20):
        body = copy.deepcopy(VALID[path])
        for _ in range(rng.choice((1, 1, 2))):
            holder, key = rng.choice(list(places(body)))
            value = copy.deepcopy(rng.choice(ODD))
            # These are valid, and only long.
            is_limit = key in ("max_tokens", "max_output_tokens")
            if not (is_limit and value in (None, 2**31)) and key != "sampling_params":
                holder[key] = value
        headers = {"Content-Type": "application/json"}
        reply = served.http.post(path, content=json.dumps(body), headers=headers)
        check(reply)
        statuses.add(reply.status_code)
    assert 400 in statuses
    assert served.http.post(path, json=VALID[path]).status_code == 200 or "lora" in path


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 100_000, b'{"prompt": "a"} x']
)
def test_a_body_that_is_no_json_object_is_a_400(served, content):
    headers = {"Content-Type": "application/json; charset=utf-8"}
    reply = served.http.post("/v1/completions", content=content, headers=headers)
    check(reply)
    assert (reply.status_code, "body" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("entry", "limit", "unit"),
    [
        (b"{}", json_parser.MAX_CONTAINERS, "lists and objects"),
        (b'"\\\\"', json_parser.MAX_STRINGS, "strings"),
        (b"1", json_parser.MAX_VALUES, "values"),
    ],
)
def test_a_body_that_would_swell_is_refused_before_it_is_parsed(served, entry, limit, unit):
    content = b'{"prompt": [%s not JSON' % ((entry + b",") * limit)
    headers = {"Content-Type": "application/json"}
    reply = served.http.post("/v1/completions", content=content, headers=headers)
    assert (reply.status_code, f"{unit}, but the limit is {limit:,}" in reply.text) == (400, True)


def test_what_stands_inside_a_string_is_not_counted(served):
    text = '\\"[{,' * json_parser.MAX_STRINGS
    assert served.post("/v1/completions", prompt="a", max_tokens=1, user=text)["choices"]


def test_text_that_is_far_too_long_is_refused_before_it_is_tokenised(served):
    def chat(content="a", **fields):
        return {"messages": [{"role": "user", "content": content} | fields]}

    long, half = "a" * 10**6, "a" * (MAX_TEXT_CHARACTERS // 2 + 1)
    too_much = f"the limit is {MAX_TEXT_CHARACTERS:,}"
    for body, reason in [
        ({"prompt": long}, "1,000,000 characters"),
        ({"prompt": [half, half]}, too_much),
        (chat(long), "1,000,000 characters"),
        (chat([{"type": "text", "text": long}]), "1,000,000 characters"),
        (chat(name=half) | {"tools": [{"function": {"name": half}}]}, too_much),
        ({"messages": chat()["messages"] * (MAX_MESSAGES + 1)}, f"is {MAX_MESSAGES:,}"),
    ]:
        path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        reply = served.http.post(path, json=body)
        assert (reply.status_code, reason in reply.text) == (400, True), reply.text


def test_an_echoed_token_must_be_in_the_vocabulary(served):
    body = {"prompt": [10**6], "max_tokens": 0, "echo": True, "logprobs": 0}
    assert served.http.post("/v1/completions", json=body).json()["error"]["param"] == "prompt"


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]}


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "response_format"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        (image({"url": "picture.png"}), "messages[0].content[0].image_url"),
        (image({"url": "data:image/png;base64,%%"}), "messages[0].content[0].image_url"),
        (image({"url": PNG, "detail": "low"}), "detail"),
    ],
)
def test_a_refused_chat_option_is_named(served, changes, param):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | changes
    reply = served.http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_an_unknown_route_or_method_has_openais_shape(served):
    replies = served.http.post("/v1/embeddings"), served.http.get("/v1/completions")
    assert [(r.status_code, r.json()["error"]["code"]) for r in replies] == [
        (404, "not_found"),
        (405, "not_found"),
    ]
