"""OpenAI's routes, through the official package: each test runs with its sync and async client."""

import asyncio
import base64
import json
from collections import Counter

import openai
import pytest

from rollout_client.testing import RolloutServer, tool_call
from tests.support import vision
from tests.support.models import oracle_logits, oracle_logprobs

# The package marks its completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is 3 + 4?"}]
IDS = {"return_token_ids": True, "ignore_eos": True}
ADD = {
    "type": "function",
    "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}},
}


class Api:
    """Calls `client.PATH(...)`, and reads a stream to its end."""

    def __init__(self, runner, url, model):
        self.runner, self.model = runner, model
        kind, http = (
            (openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient)
            if runner
            else (openai.OpenAI, openai.DefaultHttpxClient)
        )
        transport = http(trust_env=False, verify=False)
        self.client = kind(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=transport)

    def run(self, result, stream=False):
        async def finish():
            value = await result
            return [chunk async for chunk in value] if stream else value

        return self.runner.run(finish()) if self.runner else list(result) if stream else result

    def complete(self, prompt, **options):
        result = self.client.completions.create(**{"model": self.model} | options, prompt=prompt)
        return self.run(result, options.get("stream"))

    def chat(self, messages, **options):
        result = self.client.chat.completions.create(model=self.model, messages=messages, **options)
        return self.run(result, options.get("stream"))


@pytest.fixture(scope="module", params=["sync", "async"])
def connect(request, chat_folder):
    with asyncio.Runner() as runner:
        apis = []

        def connect(url, model=chat_folder):
            apis.append(Api(runner if request.param == "async" else None, url, model))
            return apis[-1]

        yield connect
        for api in apis:
            api.run(api.client.close())


@pytest.fixture(scope="module")
def api(connect, served):
    return connect(served.url)


def test_the_model_is_listed(api, chat_folder):
    (card,) = api.run(api.client.models.list()).data
    assert (card.id, card.max_model_len) == (chat_folder, 4096)
    assert api.run(api.client.models.retrieve(chat_folder)) == card


def test_one_seed_gives_the_same_tokens_over_http_and_grpc(api, served):
    options = {"n": 3, "seed": 7, "max_tokens": 12, "temperature": 0.8, "top_p": 0.9}
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    for send, prompt in ((api.complete, "Once"), (api.complete, [4, 5]), (api.chat, QUESTION)):
        reply = send(prompt, **options, extra_body=extra | IDS)
        samples = served.grpc.generate(prompt, **options, **extra)
        assert [c.token_ids for c in reply.choices] == [list(s.token_ids) for s in samples]
        texts = [c.message.content if send == api.chat else c.text for c in reply.choices]
        assert texts == [sample.text for sample in samples]
        assert reply.usage.prompt_tokens == samples[0].prompt_tokens
        assert reply.usage.total_tokens == reply.usage.prompt_tokens + 36


def test_completion_logprobs_are_the_models_own_for_each_of_several_prompts(api, chat_model):
    prompts = [[1, 2, 3], [9]]
    extra = IDS | {"return_tokens_as_token_ids": True}
    reply = api.complete(prompts, n=2, logprobs=2, seed=-1, extra_body=extra)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 4 * 16)
    for choice in reply.choices:
        assert choice.prompt_token_ids == prompts[choice.index // 2]
        assert choice.finish_reason == "length"
        table = oracle_logits(chat_model, choice.prompt_token_ids, choice.token_ids).log_softmax(-1)
        for at, token in enumerate(choice.token_ids):
            listed = {token, *table[at].topk(2).indices.tolist()}
            expected = {f"token_id:{each}": table[at, each].item() for each in listed}
            assert choice.logprobs.top_logprobs[at] == pytest.approx(expected, abs=1e-4)
            assert choice.logprobs.token_logprobs[at] == pytest.approx(
                table[at, token].item(), abs=1e-4
            )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_evaluation_harnesses_ask(api, chat_model, tokenizer, max_tokens):
    (choice,) = api.complete(
        "né ok", echo=True, logprobs=1, temperature=0, max_tokens=max_tokens
    ).choices
    ids = tokenizer.encode("né ok")
    assert choice.text.startswith("né ok")
    assert choice.logprobs.tokens[:6] == ["n", r"bytes:\xc3", r"bytes:\xa9", " ", "o", "k"]
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 3, 4, 5][: 6 + max_tokens]
    first, *rest = choice.logprobs.token_logprobs[:6]
    assert first is None
    assert rest == pytest.approx(oracle_logprobs(chat_model, ids[:1], ids[1:]), abs=1e-4)


def test_prompt_logprobs_have_ranks_and_follow_the_temperature(api, chat_model):
    prompt = [5, 6, 7, 8]
    reply = api.complete(prompt, max_tokens=1, temperature=2, extra_body={"prompt_logprobs": 3})
    first, *rest = reply.choices[0].prompt_logprobs
    assert first is None
    table = (oracle_logits(chat_model, prompt[:1], prompt[1:]) / 2).log_softmax(-1)
    for token, entries, row in zip(prompt[1:], rest, table, strict=True):
        assert set(map(int, entries)) == {token, *row.topk(3).indices.tolist()}
        for each, entry in entries.items():
            assert entry["logprob"] == pytest.approx(row[int(each)].item(), abs=1e-4)
            assert entry["rank"] == (row >= row[int(each)]).sum()


def test_chat_logprobs_give_each_tokens_bytes(api, chat_model, tokenizer):
    reply = api.chat(QUESTION, max_tokens=9, logprobs=True, top_logprobs=3, seed=1, extra_body=IDS)
    (choice,) = reply.choices
    content = choice.logprobs.content
    expected = oracle_logprobs(chat_model, reply.prompt_token_ids, choice.token_ids)
    assert [entry.logprob for entry in content] == pytest.approx(expected, abs=1e-4)
    assert {len(entry.top_logprobs) for entry in content} == {3}
    raw = bytes(byte for entry in content for byte in entry.bytes)
    assert raw.decode(errors="replace") == tokenizer.decode(choice.token_ids)


def test_a_stream_joins_to_the_whole_reply_and_stops_at_a_stop_string(api):
    options = {"n": 2, "seed": 3, "max_tokens": 16, "extra_body": IDS}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    for send, prompt, text_of in (
        (api.complete, "Once", lambda choice: choice.text),
        (api.chat, QUESTION, lambda c: (getattr(c, "delta", None) or c.message).content or ""),
    ):
        unstopped = text_of(send(prompt, **options).choices[0])
        stop = next(unstopped[at : at + 2] for at in range(3, 12) if unstopped[at + 1].isascii())
        whole = send(prompt, stop=stop, **options)
        assert text_of(whole.choices[0]) == unstopped.partition(stop)[0]
        assert whole.choices[0].finish_reason == "stop"

        *chunks, last = send(prompt, stop=[stop], **options, **streaming)
        assert last.usage.total_tokens == whole.usage.total_tokens
        for choice in whole.choices:
            parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
            assert "".join(map(text_of, parts)) == text_of(choice)
            assert [token for part in parts for token in part.token_ids] == choice.token_ids
            assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]


def test_continuous_usage_counts_each_choice_so_far(api, tokenizer):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    options = {"n": 2, "max_tokens": 5, "stream": True, "stream_options": usage, "extra_body": IDS}
    chat = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    for send, prompt, lengths in (
        (api.complete, [[1, 2], [3]], [2, 1]),
        (api.chat, QUESTION, [len(chat)]),
    ):
        *chunks, last = send(prompt, **options)
        sampled = Counter()
        for chunk in chunks:
            (choice,) = chunk.choices
            sampled[choice.index] += len(choice.token_ids)
            counts = lengths[choice.index // 2], sampled[choice.index]
            assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == counts
            assert chunk.usage.total_tokens == sum(counts)
        assert last.usage.completion_tokens == sampled.total() == 10 * len(lengths)


def test_vllms_fields_are_null_when_they_were_not_asked_for(api):
    (choice,) = api.complete("Once", max_tokens=1).choices
    assert (choice.prompt_logprobs, choice.prompt_token_ids, choice.token_ids) == (None,) * 3
    reply = api.chat(QUESTION, max_tokens=1)
    (choice,) = reply.choices
    assert (reply.prompt_logprobs, reply.prompt_token_ids, choice.token_ids) == (None,) * 3
    assert (choice.message.reasoning, choice.message.reasoning_content) == (None, None)


def test_replies_carry_the_version_of_the_weights_that_were_pushed(api, served, chat_model):
    changed = {name: tensor * 1.5 for name, tensor in chat_model.state_dict().items()}
    before = api.complete([1, 2], max_tokens=0, echo=True, logprobs=0).choices[0].logprobs
    try:
        served.grpc.push_weights(changed, policy_version=41)
        reply = api.complete([1, 2], max_tokens=2, echo=True, logprobs=0, extra_body=IDS)
        assert (reply.policy_version, reply.prompt_policy_version) == (41, 41)
        assert reply.choices[0].policy_versions == [41, 41]
        assert reply.choices[0].logprobs.token_logprobs[1] != before.token_logprobs[1]
        assert api.chat(QUESTION, max_tokens=1, stream=True)[0].policy_version == 41
    finally:
        served.grpc.push_weights(chat_model, policy_version=0)


def test_a_tool_call_goes_out_and_its_result_comes_back(connect, chat_folder, tokenizer):
    script = [tool_call("add", a="3", b="é"), "It is 7."]
    with RolloutServer(
        chat_folder, script=script, per_conversation=True, http=True, portable=False
    ) as server:
        api = connect(server.http_url)
        first = api.chat(QUESTION, tools=[ADD], extra_body={"return_token_ids": True})
        (choice,) = first.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "add",
            {"a": 3, "b": "é"},
        )
        assert '"name": "add"' in tokenizer.decode(first.prompt_token_ids)

        chunks = [chunk.choices[0] for chunk in api.chat(QUESTION, tools=[ADD], stream=True)]
        (streamed,) = [each for chunk in chunks for each in chunk.delta.tool_calls or ()]
        assert (streamed.index, streamed.function.arguments) == (0, call.function.arguments)
        assert chunks[0].delta.role == "assistant"
        assert chunks[-1].finish_reason == "tool_calls"

        result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
        second = api.chat(
            [*QUESTION, choice.message, result], tools=[ADD], extra_body={"return_token_ids": True}
        )
        assert second.choices[0].message.content == "It is 7."
        assert '{"a": 3, "b": "é"}' in tokenizer.decode(second.prompt_token_ids)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens

        (unparsed,) = api.chat(QUESTION, tools=[ADD], tool_choice="none").choices
        assert unparsed.message.content.startswith("<tool_call>")
        assert (unparsed.message.tool_calls, unparsed.finish_reason) == (None, "stop")


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"temperature": -1}, "temperature", "at least 0"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"n": "2"}, "n", "valid integer, not '2'"),
        ({"stop": [1]}, "stop[0]", "valid string"),
        ({"frequency_penalty": 2.5}, "frequency_penalty", "from -2 to 2"),
        ({"logit_bias": {"5": 101}}, "logit_bias", "from -100 to 100"),
        ({"extra_body": {"guided_grammar": "a"}}, "guided_grammar", "not supported.*JSON schema"),
    ],
)
def test_a_bad_option_is_a_400_that_names_it(api, options, param, words):
    for send, prompt, stream in ((api.complete, "Once", False), (api.chat, QUESTION, True)):
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            send(prompt, stream=stream, **options)
        assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_options_that_ask_for_nothing_are_accepted(api):
    neutral = {"frequency_penalty": 0, "logit_bias": {}, "user": "me", "stop": None, "seed": None}
    assert api.complete("Once", max_tokens=1, best_of=1, **neutral).choices
    assert api.chat(QUESTION, max_tokens=1, response_format={"type": "text"}, **neutral).choices


def test_a_long_prompt_and_an_unknown_model_are_4xx(api):
    with pytest.raises(openai.BadRequestError, match=r"5,?000 tokens.* 4,?096"):
        api.complete("x" * 5000, stream=True)
    with pytest.raises(openai.NotFoundError, match="'gpt-4' does not exist") as caught:
        api.complete("Once", model="gpt-4")
    assert caught.value.code == "model_not_found"


def test_an_image_arrives_as_a_data_url(connect, tmp_path):
    model, processor = vision.tiny_vlm()
    image, text = vision.square("red"), {"type": "text", "text": "What colour?"}
    url = "data:image/png;base64," + base64.b64encode(vision.file_of(image)).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, text]
    with RolloutServer(vision.save_vlm(model, processor, tmp_path), http=True) as server:
        api = connect(server.http_url, model="")
        reply = api.chat(
            [{"role": "user", "content": parts}], max_tokens=4, logprobs=True, extra_body=IDS
        )
        usage = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
        chunks = api.chat([{"role": "user", "content": parts}], n=2, max_tokens=2, **usage)
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {reply.usage.prompt_tokens}
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in chunks)
    chat = [{"role": "user", "content": [{"type": "image"}, text]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = vision.processed(processor, prompt, [image])
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    (choice,) = reply.choices
    expected = vision.oracle_image_logprobs(model, inputs, choice.token_ids)
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected, abs=1e-4)
