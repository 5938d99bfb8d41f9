"""Other people's agents, as they come, each with a task of two turns."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.episodes.parts import assert_computes_only_new_tokens, assert_exact

CALL = '<tool_call>{"name": "add", "arguments": {"a":3,"b":4}}</tool_call>'


@pytest.fixture
def episode(rig, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return rig.client.open_episode(return_raw_logprobs=True)


@pytest.fixture
def check(rig, chat_model, episode):
    def check(*texts):
        record = rig.client.close_episode(episode.id)
        assert [[turn.text for turn in row.turns] for row in record.rows] == [list(texts)]
        assert_exact(chat_model, *record.rows, column="raw_logprobs")
        assert_computes_only_new_tokens(*record.rows)
        return rig.policy.tokenizer.decode(record.rows[0].token_ids)

    return check


@pytest.fixture(scope="module")
def runner():
    """The Agents SDK shares its connections across a process, so it needs one event loop."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_with_its_defaults(rig, episode, check, monkeypatch, runner, streamed):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    monkeypatch.setenv("OPENAI_BASE_URL", episode.base_url)
    monkeypatch.setenv("OPENAI_API_KEY", episode.api_key)

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    async def run():
        agent = agents.Agent(name="Adder", instructions="Be brief.", tools=[add])
        if not streamed:
            return await agents.Runner.run(agent, "What is 3 + 4?")
        result = agents.Runner.run_streamed(agent, "What is 3 + 4?")
        async for _ in result.stream_events():
            pass
        return result

    rig.policy.will_say(CALL, "It is 7.")
    assert runner.run(run()).final_output == "It is 7."
    assert "<tool_response>7</tool_response>" in check(CALL, "It is 7.")


def test_langchains_structured_output(rig, episode, check):
    langchain = pytest.importorskip("langchain_openai")

    class Verdict(BaseModel):
        right: bool

    chat = langchain.ChatOpenAI(model="gpt-4o", base_url=episode.base_url, api_key=episode.api_key)
    judge = chat.with_structured_output(Verdict)
    rig.policy.will_say('{"right": true}', '{"right": false}')
    messages = [("user", "Is 3 + 4 = 7?")]
    first = judge.invoke(messages)
    second = judge.invoke([*messages, ("assistant", first.model_dump_json()), ("user", "Or 8?")])
    assert (first.right, second.right) == (True, False)
    check('{"right": true}', '{"right": false}')


@pytest.mark.parametrize("streamed", [False, True])
def test_the_anthropic_package(rig, episode, check, streamed):
    anthropic = pytest.importorskip("anthropic")
    numbers = {"type": "object", "properties": dict.fromkeys("ab", {"type": "integer"})}  # noqa: RUF024
    options = {
        "model": "any",
        "max_tokens": 99,
        "tools": [{"name": "add", "input_schema": numbers}],
    }
    rig.policy.will_say(f"I will add. {CALL}", "It is 7.")
    with anthropic.Anthropic(base_url=episode.base_url, api_key=episode.api_key) as api:

        def ask(messages):
            if not streamed:
                return api.messages.create(messages=messages, **options)
            with api.messages.stream(messages=messages, **options) as stream:
                return stream.get_final_message()

        messages = [{"role": "user", "content": "What is 3 + 4?"}]
        first = ask(messages)
        call = first.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id}
        messages += [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result | {"content": str(sum(call.input.values()))}]},
        ]
        assert ask(messages).content[0].text == "It is 7."
    assert "<tool_response>7</tool_response>" in check(f"I will add. {CALL}", "It is 7.")
