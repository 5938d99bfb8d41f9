"""The Messages API, through the `anthropic` package."""

import re

import anthropic
import pytest

from rollout_grpc.core.errors import ServerError
from tests.support.dialects import ADD_SCHEMA, CALL, THOUGHT, anthropic_client

ADD = {"name": "add", "input_schema": ADD_SCHEMA}
CACHED = {"cache_control": {"type": "ephemeral"}}
QUESTION = [{"role": "user", "content": "3 + 4?"}]
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def client(playback):
    with anthropic_client(playback.url) as client:
        yield client


def send(client, stream, messages=QUESTION, **options):
    options = {"model": "", "max_tokens": 300, "messages": messages} | options
    if not stream:
        return client.messages.create(**options)
    with client.messages.stream(**options) as events:
        return events.get_final_message()


def result_of(call, content):
    block = {"type": "tool_result", "tool_use_id": call.id, "content": content}
    return {"role": "user", "content": [block | CACHED, {"type": "text", "text": "Go on."}]}


@BOTH_WAYS
def test_a_tool_loop_in_an_episode_is_one_row(playback, stream):
    playback.play(f"{THOUGHT}Wait.\n{CALL}", "7")
    episode = playback.grpc.open_episode()
    options = {"model": "claude-x", "tools": [ADD | CACHED]}
    options["system"] = [{"type": "text", "text": "Be brief."} | CACHED]
    with anthropic_client(episode.base_url, episode.api_key) as client:
        first = send(client, stream, **options)
        thinking, text, call = first.content
        assert (thinking.thinking, text.text, first.stop_reason) == ("A sum.", "Wait.", "tool_use")
        assert (call.name, call.input) == ("add", {"a": 3, "b": 4})
        reply = {"role": "assistant", "content": first.content}
        second = send(client, stream, [*QUESTION, reply, result_of(call, "7")], **options)
        counted = client.messages.count_tokens(messages=QUESTION, **options).input_tokens
    assert (second.content[0].text, second.stop_reason, second.model) == (
        "7",
        "end_turn",
        "claude-x",
    )
    (row,) = playback.grpc.close_episode(episode.id).rows
    one, two = row.turns
    assert counted == one.start
    assert second.usage.cache_read_input_tokens >= one.end - 1
    assert second.usage.cache_read_input_tokens + second.usage.input_tokens == two.start
    assert second.usage.output_tokens == two.end - two.start
    prompt = playback.prompt()
    assert prompt.index("Be brief.") < prompt.index("<tool_response>\n7\n") < prompt.index("Go on.")
    assert "cache_control" not in prompt


@BOTH_WAYS
@pytest.mark.parametrize(
    "reply",
    ["", THOUGHT, f"So{CALL}on", '<tool_call>{"name": "add", "arguments": "3 4"}</tool_call>'],
)
def test_whatever_the_policy_writes_comes_back_as_one_turn(playback, stream, reply):
    playback.play(reply, "")
    episode = playback.grpc.open_episode()
    with anthropic_client(episode.base_url, episode.api_key) as client:
        content = send(client, stream, tools=[ADD]).content
        send(
            client,
            stream,
            [*QUESTION, {"role": "assistant", "content": content}, *QUESTION],
            tools=[ADD],
        )
    assert content[-1].type in ("text", "tool_use")
    (row,) = playback.grpc.close_episode(episode.id).rows
    assert len(row.turns) == 2


@BOTH_WAYS
@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"stop_sequences": ["three", ", t", "never"]}, ("one", "stop_sequence", ", t")),
        ({"stop_sequences": ["never"]}, ("one, two, three", "end_turn", None)),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
    ],
)
def test_the_reply_says_why_it_stopped(client, playback, stream, options, ending):
    playback.play("one, two, three")
    reply = send(client, stream, **options)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ending


def test_a_last_message_of_the_assistant_is_continued(client, playback):
    playback.play(" 7.")
    reply = send(client, False, [*QUESTION, {"role": "assistant", "content": "It is"}])
    assert (playback.prompt()[-5:], reply.content[0].text) == ("It is", " 7.")


def test_thinking_can_be_turned_off_or_left_out(client, playback):
    playback.play("7", THOUGHT + "7")
    send(client, False, thinking={"type": "disabled"})
    assert playback.prompt().endswith("</think>\n\n")
    reply = send(
        client, True, thinking={"type": "enabled", "budget_tokens": 99, "display": "omitted"}
    )
    assert (reply.content[0].thinking, reply.content[1].text) == ("", "7")


def user(*blocks):
    return {"messages": [{"role": "user", "content": blocks}]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"container": "c"}, "'container' is not supported"),
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            r"tools\[0\].type: 'bash_20250124'",
        ),
        ({"tool_choice": {"type": "any"}}, "has no tools"),
        (user({"type": "document", "source": {}}), r"content\[0\].type: 'document'"),
        (
            user({"type": "image", "source": {"type": "url", "url": "a.png"}}),
            "'url' is not.*base64",
        ),
        (user({"type": "thinking", "thinking": "", "signature": ""}), "of the user"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
    ],
)
def test_what_is_not_honoured_is_refused_in_anthropics_shape(client, options, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        send(client, True, **options)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert re.search(words, body["error"]["message"])


def test_an_unknown_model_and_a_failure_in_a_stream_are_raised(client, playback):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        send(client, False, model="claude-x")
    playback.play(("Seven", ServerError("The step failed.")))
    with pytest.raises(anthropic.APIStatusError, match=r"The step failed.*api_error"):
        send(client, True)
