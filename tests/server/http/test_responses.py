"""The Responses API, through the `openai` package and the Agents SDK."""

import asyncio
import json

import openai
import pydantic
import pytest

from rollout_grpc.core.errors import ServerError
from tests.support.dialects import ADD_SCHEMA, CALL, THOUGHT, openai_client
from tests.support.models import oracle_logprobs

ADD = {"type": "function", "name": "add", "parameters": ADD_SCHEMA, "strict": False}
QUESTION = [{"role": "user", "content": "3 + 4?"}]


@pytest.fixture(scope="module")
def client(playback):
    with openai_client(f"{playback.url}/v1") as client:
        yield client


def respond(client, stream, **options):
    if not stream:
        return client.responses.create(model="", **options)
    events = list(client.responses.create(model="", stream=True, **options))
    assert [event.sequence_number for event in events] == [*range(len(events))]
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        deltas = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        assert {event.item_id for event in deltas} <= {item.id}
        assert "".join(event.delta for event in deltas) == said(item)
    return response


def said(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_has_the_prompts_of_chat_completions(client, playback, stream):
    playback.play(f"{THOUGHT}Wait.\n{CALL}\n{CALL}", "7", "7")
    history = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Add."}]},
        *QUESTION,
    ]
    options = {"instructions": "Be brief.", "tools": [ADD], "store": True}
    first = respond(client, stream, input=history, **options)
    assert [(item.type, said(item)) for item in first.output] == [
        ("reasoning", "A sum."),
        ("message", "Wait."),
        *[("function_call", '{"a": 3, "b": 4}')] * 2,
    ]
    usage = first.usage
    assert usage.input_tokens == len(playback.requests[0].prompt_token_ids)
    assert usage.output_tokens_details.reasoning_tokens == len(
        playback.tokenizer.encode("<think>\nA sum.\n")
    )
    assert (
        client.responses.input_tokens.count(
            input=history, **{"instructions": "Be brief.", "tools": [ADD]}
        ).input_tokens
        == usage.input_tokens
    )

    calls = first.output[2:]
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "7"} for c in calls]
    second = respond(client, stream, input=[*history, *first.output, *results], **options)
    assert (second.output_text, second.status, second.policy_version) == ("7", "completed", 0)

    functions = [
        {"type": "function", "function": {"name": "add", "arguments": c.arguments}} for c in calls
    ]
    chat = [
        {"role": "system", "content": "Be brief.\nAdd."},
        *QUESTION,
        {"role": "assistant", "content": "Wait.", "reasoning": "A sum.", "tool_calls": functions},
        *[{"role": "tool", "content": "7"}] * 2,
    ]
    tool = {"type": "function", "function": {k: v for k, v in ADD.items() if k != "type"}}
    client.chat.completions.create(model="", messages=chat, tools=[tool])
    assert playback.prompt(1) == playback.prompt(2)
    assert "A sum." in playback.prompt(1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_reply_is_incomplete_and_has_the_models_logprobs(client, playback, stream):
    playback.play("Seven, surely")
    response = respond(client, stream, input="?", max_output_tokens=5, top_logprobs=2)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    ((part,),) = (item.content for item in response.output)
    prompt, tokens = playback.requests[0].prompt_token_ids, playback.tokenizer.encode("Seven")
    expected = oracle_logprobs(playback.model, prompt, tokens)
    assert [entry.logprob for entry in part.logprobs] == pytest.approx(expected, abs=1e-4)
    assert (part.text, {len(entry.top_logprobs) for entry in part.logprobs}) == ("Seven", {2})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reply", ["", THOUGHT, f"So{CALL}on", f"a{THOUGHT}b", "<tool_call>{"])
def test_whatever_the_policy_writes_comes_back_as_one_turn(playback, stream, reply):
    playback.play(reply, reply, "")
    episode, history = playback.grpc.open_episode(), [*QUESTION]
    with openai_client(episode.base_url, episode.api_key) as client:
        # As when one agent goes on from another, with no message between.
        for _ in range(3):
            history += respond(client, stream, input=history, tools=[ADD]).output
            if "</tool_call>" in reply:
                history.append({"type": "function_call_output", "call_id": "c", "output": ""})
    (row,) = playback.grpc.close_episode(episode.id).rows
    assert len(row.turns) == 3


def test_the_effort_reaches_the_template(client, playback):
    playback.play("", "")
    for effort in ("none", "high"):
        client.responses.create(
            model="", input="?", reasoning={"effort": effort, "summary": "auto"}
        )
        assert ("</think>" in playback.prompt()) == (effort == "none")


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"previous_response_id": "r"}, "previous_response_id", "whole history"),
        ({"truncation": "auto"}, "truncation", "never cuts"),
        ({"background": True}, "background", "not supported"),
        ({"tools": [ADD, {"type": "web_search"}]}, "tools[1].type", "web_search.*function"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
            "input_file",
        ),
        (
            {"input": [{"type": "function_call", "call_id": "c", "arguments": ""}]},
            "input[0].name",
            "required",
        ),
        ({"input": []}, "messages", "no messages"),
        (
            {"tools": [ADD], "tool_choice": {"type": "function", "name": "sub"}},
            "tool_choice",
            "sub.*add",
        ),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(client, options, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        client.responses.create(model="", stream=True, **{"input": "?"} | options)
    assert caught.value.param == param


def test_a_failure_in_a_stream_is_raised(client, playback):
    playback.play(("Seven", ServerError("The step failed.")))
    events = client.responses.create(model="", input="?", stream=True)
    assert next(events).type == "response.created"
    with pytest.raises(openai.APIError, match="The step failed"):
        list(events)


class Sum(pydantic.BaseModel):
    total: int


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_runs_as_it_comes(playback, stream):
    agents = pytest.importorskip("agents")

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(
            base_url=episode.base_url, api_key=episode.api_key, http_client=http
        ) as client:
            agent = agents.Agent(name="Adder", instructions="Add.", tools=[add], output_type=Sum)
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, "3 + 4?", run_config=config)
            result = agents.Runner.run_streamed(agent, "3 + 4?", run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)
    playback.play(
        '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>',
        json.dumps({"total": 7}),
    )
    episode = playback.grpc.open_episode()
    assert asyncio.run(run()).final_output == Sum(total=7)
    assert "<tool_response>\n7\n" in playback.prompt()
    assert all(request.grammar for request in playback.requests)
    (row,) = playback.grpc.close_episode(episode.id).rows
    first, second = row.turns
    assert second.cached_prompt_tokens >= first.end - 1
