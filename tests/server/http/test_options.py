"""Sampling options and formats, as HTTP's clients spell them."""

import json

import pydantic
import pytest

from tests.support.dialects import THOUGHT, anthropic_client, openai_client

QUESTION = [{"role": "user", "content": "?"}]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
FITTING = {"a": 1}, {"a": 2}
BODIES = {
    "/v1/completions": {"prompt": "?", "max_tokens": 12},
    "/v1/chat/completions": {"messages": QUESTION, "max_tokens": 12},
    "/v1/responses": {"input": "?", "max_output_tokens": 12},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 12},
}


def text_of(reply):
    if "choices" in reply:
        (choice,) = reply["choices"]
        return choice["message"]["content"] if "message" in choice else choice["text"]
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


@pytest.mark.parametrize("path", BODIES)
def test_every_dialect_samples_as_grpc_does(served, tokenizer, path):
    letters = tokenizer.encode("abcd")
    options = {"seed": 5, "presence_penalty": 1.5, "frequency_penalty": 0.5, "min_tokens": 12}
    options |= {"allowed_token_ids": letters, "bad_words": ["ab"], "logit_bias": {letters[0]: 3}}
    prompt = "?" if path == "/v1/completions" else QUESTION
    (sample,) = served.grpc.generate(prompt, max_tokens=12, **options)
    assert text_of(served.post(path, **BODIES[path], **options)) == sample.text
    assert (len(sample.text), "ab" in sample.text) == (12, False)


def test_a_choice_has_the_models_own_logprobs_and_entropies_on_request(served):
    options = {"seed": 1, "max_tokens": 9, "return_raw_logprobs": True, "return_entropy": True}
    (sample,) = served.grpc.generate(QUESTION, regex="a+b", return_prompt_token_ids=True, **options)
    prompt, options["guided_regex"] = sample.prompt_token_ids, "a+b"
    for reply in (
        served.post("/v1/chat/completions", messages=QUESTION, **options),
        served.post("/v1/completions", prompt=prompt, **options),
        served.post("/inference/v1/generate", token_ids=prompt, sampling_params=options),
    ):
        (choice,) = reply["choices"]
        assert choice["raw_logprobs"] == pytest.approx(sample.raw_logprobs, abs=1e-4)
        assert choice["entropies"] == pytest.approx(sample.entropies, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "content"),
    [
        ({}, "a, b, c"),
        ({"skip_special_tokens": False}, "a<|pad|>, b, c"),
        ({"skip_special_tokens": False, "stop": "|>, b"}, "a<|pad"),
        ({"stop": ",", "include_stop_str_in_output": True}, "a,"),
        ({"stop": "<|pad|>", "include_stop_str_in_output": True}, "a<|pad|>"),
        ({"stop": ",", "min_tokens": 4}, "a, b"),
        ({"stop": "a<|pad|>", "skip_special_tokens": False}, ""),
    ],
)
def test_a_parsed_reply_keeps_what_the_plain_text_keeps(playback, options, content):
    for tools in ([], [{"function": {"name": "f"}}]):
        playback.play("a<|pad|>, b, c")
        body = {"messages": QUESTION, "tools": tools} | options
        assert text_of(playback.http.post("/v1/chat/completions", json=body).json()) == content


def test_what_clients_send_without_asking_for_anything_is_accepted(served):
    idle = {
        "add_special_tokens": False,
        "include_reasoning": True,
        "store": True,
        "session_id": "s",
    }
    part = {"type": "text", "text": "?", "cache_control": {"type": "ephemeral"}}
    chat = [{"role": "user", "content": [part]}]
    reply = served.post("/v1/chat/completions", messages=chat, max_tokens=1, logit_bias=[], **idle)
    assert reply["weight_version"] == reply["policy_version"] == 0
    (choice,) = served.post("/v1/completions", prompt="a", max_tokens=1, logprobs=True)["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == 1


def test_the_reasoning_can_be_left_out(playback):
    playback.play(THOUGHT + "7")
    body = {"messages": QUESTION, "include_reasoning": False}
    message = playback.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert (message["content"], message["reasoning"]) == ("7", None)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_random_model_keeps_to_a_format_however_it_is_spelt(served, path):
    def sample(**options):
        return text_of(served.post(path, **BODIES[path] | {"max_tokens": 400} | options))

    named = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    assert json.loads(sample(response_format=named)) in FITTING
    assert json.loads(sample(guided_json=json.dumps(SCHEMA))) in FITTING
    tight = {"json": SCHEMA, "disable_any_whitespace": True}
    assert sample(structured_outputs=tight) in ('{"a":1}', '{"a":2}')
    assert sample(response_format={"type": "json_object"}, max_tokens=1) == "{"
    for options in ({"regex": "yes|no"}, {"choice": ["yes", "no"]}):
        older = {f"guided_{name}": value for name, value in options.items()}
        assert {sample(structured_outputs=options), sample(**older)} <= {"yes", "no"}

    named["json_schema"]["schema"] = {"not": {}}
    error = served.http.post(path, json=BODIES[path] | {"response_format": named}).json()["error"]
    assert (error["param"], "'not'" in error["message"]) == ("response_format", True)


def test_a_random_model_calls_the_tool_that_each_dialect_demands(served):
    tools = [{"name": name, "parameters": SCHEMA, "strict": True} for name in "fg"]
    with openai_client(f"{served.url}/v1") as client, anthropic_client(served.url) as claude:
        (choice,) = client.chat.completions.create(
            model="",
            messages=QUESTION,
            tools=[{"type": "function", "function": tool} for tool in tools],
            tool_choice="required",
            parallel_tool_calls=False,
        ).choices
        (item,) = client.responses.create(
            model="",
            input="?",
            tools=[tool | {"type": "function"} for tool in tools],
            tool_choice={"type": "function", "name": "g"},
        ).output
        (block,) = claude.messages.create(
            model="",
            max_tokens=400,
            messages=QUESTION,
            tools=[{"name": name, "input_schema": SCHEMA} for name in "fg"],
            tool_choice={"type": "tool", "name": "f"},
        ).content
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, item.name, block.name) == ("tool_calls", "g", "f")
    for arguments in (json.loads(call.function.arguments), json.loads(item.arguments), block.input):
        assert arguments in FITTING


class Verdict(pydantic.BaseModel):
    right: bool


def test_each_clients_own_structured_output_works(served):
    with openai_client(f"{served.url}/v1") as client, anthropic_client(served.url) as claude:
        response = client.responses.parse(model="", input="?", text_format=Verdict)
        message = claude.messages.parse(
            model="", max_tokens=400, messages=QUESTION, output_format=Verdict
        )
    assert type(response.output_parsed) is type(message.parsed_output) is Verdict

    episode = served.grpc.open_episode()
    langchain = pytest.importorskip("langchain_openai")
    chat = langchain.ChatOpenAI(
        model="policy", base_url=episode.base_url, api_key=episode.api_key, max_retries=0, seed=0
    )
    judge, history = chat.with_structured_output(Verdict, include_raw=True), [("user", "?")]
    for _ in range(2):
        result = judge.invoke(history)
        assert type(result["parsed"]) is Verdict
        history += [result["raw"], ("user", "Again.")]
    (row,) = served.grpc.close_episode(episode.id).rows
    assert len(row.turns) == 2
