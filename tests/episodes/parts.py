"""A server whose replies a test dictates, an agent on plain HTTP, and the oracle for a row."""

import contextlib
from collections import deque
from dataclasses import replace

import pytest
import torch

from rollout_client import RolloutClient
from rollout_grpc.core.weights import DType
from rollout_grpc.embedded import EmbeddedServer, EngineOptions
from tests.support.http import http_client


class Policy:
    """Each sample replays the next of `replies`. Without any, the model samples freely."""

    def __init__(self):
        self.replies = deque()

    def over(self, backend):
        self._backend, self.tokenizer = backend, backend.codec.tokenizer
        return self

    def __getattr__(self, name):
        return getattr(self.__dict__["_backend"], name)

    def generate(self, request):
        if self.replies:
            script = tuple(tuple(self.replies.popleft()) for _ in range(request.n))
            request = replace(request, script=script)
        return self._backend.generate(request)

    def will_say(self, *texts):
        self.replies += [self.encode(text + self.tokenizer.eos_token) for text in texts]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


class Rig:
    def __init__(self, client, http, policy=None):
        self.client, self.http, self.policy = client, http, policy

    def agent(self, **options):
        return Agent(self, self.client.open_episode(**{"seed": 0} | options))


@contextlib.contextmanager
def running_rig(folder, **options):
    """The server has no HTTP port until the first episode opens one, as a trainer's own."""
    policy = Policy()
    engine = EngineOptions(
        model=folder, dtype=DType.FLOAT32, device="cpu", portable=True, **options
    )
    with (
        contextlib.closing(EmbeddedServer(engine, policy.over)) as server,
        RolloutClient(server.address, timeout=60) as client,
        http_client() as http,
    ):
        rig = Rig(client, http, policy)
        rig.address = server.address
        yield rig


class Agent:
    def __init__(self, rig, episode):
        self.rig, self.episode, self.messages = rig, episode, []

    def post(self, messages, **options):
        return self.rig.http.post(
            f"{self.episode.base_url}/chat/completions",
            json={"model": "gpt-4o", "messages": messages} | options,
            headers={"authorization": f"Bearer {self.episode.api_key}"},
        )

    def ask(self, messages, **options):
        """The message of each choice."""
        reply = self.post(messages, **options)
        assert reply.status_code == 200, reply.text
        return [choice["message"] for choice in reply.json()["choices"]]

    def say(self, content, **options):
        """One more turn of the conversation in `messages`."""
        self.messages.append(user(content))
        self.messages += self.ask(self.messages, **options)
        return self.messages[-1]

    def refusal(self, **options):
        reply = self.post([*self.messages, user("?")], **{"max_tokens": 1} | options)
        return reply.status_code, reply.json()["error"]["message"]

    def close(self):
        return self.rig.client.close_episode(self.episode.id)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def sampled(row, column="token_ids"):
    return [value for value, own in zip(getattr(row, column), row.loss_mask, strict=True) if own]


def oracle_table(model, row, **inputs):
    """By one forward pass over the row: the logits from which each token in the loss came."""
    with torch.no_grad():
        logits = model(torch.tensor([row.token_ids]), use_cache=False, **inputs).logits[0]
    return logits[:-1][torch.tensor(row.loss_mask[1:], dtype=torch.bool)]


def oracle_row(model, row, **inputs):
    table = oracle_table(model, row, **inputs).log_softmax(-1)
    return table[range(len(table)), sampled(row)].tolist()


def assert_exact(model, *rows, column="logprobs"):
    for row in rows:
        assert len(row.token_ids) == len(row.policy_versions)
        assert sampled(row, column) == pytest.approx(oracle_row(model, row), abs=1e-3)


def assert_computes_only_new_tokens(row):
    """A reply's last token has not been through the model, so it counts as new."""
    ends = [turn.end - 1 for turn in row.turns[:-1]]
    assert all(t.cached_prompt_tokens >= end for t, end in zip(row.turns[1:], ends, strict=True))
