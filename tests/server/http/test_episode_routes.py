"""What an episode's base URL and key reach."""

import pytest

from tests.support.dialects import CALL, THOUGHT, openai_client
from tests.support.models import oracle_logprobs

QUESTION = [{"role": "user", "content": "3 + 4?"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
ONE_TOKEN = {"model": "any name", "messages": QUESTION, "max_tokens": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions_are_recorded_as_one_row(playback, stream):
    playback.play(THOUGHT + CALL, "7")
    episode, chat = playback.grpc.open_episode(top_logprobs=3), [*QUESTION]
    with openai_client(episode.base_url, episode.api_key) as client:
        for _ in range(2):
            options = {"model": "gpt-x", "messages": chat, "tools": TOOLS, "logprobs": True}
            if stream:
                with client.chat.completions.stream(**options, top_logprobs=1) as events:
                    reply = events.get_final_completion()
            else:
                reply = client.chat.completions.create(**options, top_logprobs=1)
            (choice,) = reply.choices
            assert reply.model == "gpt-x"
            assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {1}
            chat += [choice.message, {"role": "tool", "content": "7"}]
    (row,) = playback.grpc.close_episode(episode.id).rows
    sampled = [at for at, in_loss in enumerate(row.loss_mask) if in_loss]
    text = playback.tokenizer.decode(
        [row.token_ids[at] for at in sampled], skip_special_tokens=True
    )
    assert text == THOUGHT + CALL + "7"
    expected = [0, *oracle_logprobs(playback.model, row.token_ids[:1], row.token_ids[1:])]
    for at in sampled:
        assert row.logprobs[at] == pytest.approx(expected[at], abs=1e-4)
        assert len(row.top_logprobs[at].token_ids) == 3


def test_the_key_samples_in_its_episode_and_does_nothing_else(playback):
    playback.play()
    mine, other = playback.grpc.open_episode(), playback.grpc.open_episode()
    http, key = playback.http, {"x-api-key": mine.api_key}
    chat = f"{mine.base_url}/chat/completions"
    assert http.post(chat, json=ONE_TOKEN).status_code == 401
    assert (
        http.post(f"{other.base_url}/chat/completions", json=ONE_TOKEN, headers=key).status_code
        == 401
    )
    assert http.post(chat, json=ONE_TOKEN, headers=key | {"Origin": "null"}).status_code == 403
    scoring = http.post(chat, json=ONE_TOKEN | {"prompt_logprobs": 1}, headers=key)
    assert scoring.json()["error"]["param"] == "prompt_logprobs"

    paths = http.get("/openapi.json").json()["paths"]
    for method, path in [(verb, each) for each in paths for verb in paths[each]]:
        if path != "/health":
            assert http.request(method, path, headers=key).status_code == 403, path
        if not path.startswith(("/v1/models", "/v1/chat", "/v1/responses", "/v1/messages")):
            for base in (mine.base_url, mine.base_url.removesuffix("/v1")):
                reply = http.request(method, base + path, headers=key)
                assert (reply.status_code, "An episode has only" in reply.text) == (404, True)
    assert not playback.requests

    # A sandbox knows the server by a name of its own.
    assert http.post(chat, json=ONE_TOKEN, headers=key | {"Host": "host.internal"}).is_success
    assert http.get(f"{mine.base_url}/models/org/any", headers=key).json()["id"] == "org/any"
    assert [len(playback.grpc.close_episode(e.id).rows) for e in (mine, other)] == [1, 0]
    closed = http.post(chat, json=ONE_TOKEN, headers=key)
    assert (closed.status_code, "closed" in closed.text) == (400, True)
