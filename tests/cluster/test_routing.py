import random
from collections import Counter

from rollout_grpc.cluster.replicas import routing
from rollout_grpc.cluster.replicas.routing import Prefixes, RoutingPolicy
from rollout_grpc.core.generation import ChatMessage, GenerateRequest


class Traffic:
    """Requests that never finish."""

    def __init__(self, replicas, max_sequences=256):
        self.routing, self.loads = RoutingPolicy(max_sequences), dict.fromkeys(range(replicas), 0)
        self.rng = random.Random(0)

    def tokens(self, count):
        return tuple(self.rng.choices(range(1000), k=count))

    def send(self, prompt=(), **fields):
        request = GenerateRequest(prompt_token_ids=prompt, **fields)
        index = self.routing.choose(Prefixes.of(request), self.loads)
        self.loads[index] += 1
        return index


def test_groups_stay_together_and_a_shared_preamble_does_not_gather_them():
    traffic = Traffic(4)
    preamble = traffic.tokens(200)
    calls = [preamble + traffic.tokens(length) for length in range(3, 19)] * 8
    traffic.rng.shuffle(calls)
    places = {(prompt, traffic.send(prompt)) for prompt in calls}
    assert len(places) == 16
    assert set(Counter(index for _, index in places).values()) <= {3, 4, 5}


def test_a_conversation_stays_though_another_replica_is_idler():
    traffic = Traffic(2)
    for first in (5, 16, 47):
        prompt = traffic.tokens(first)
        home = traffic.send(prompt)
        traffic.loads = {home: 40, 1 - home: 0}
        for _ in range(4):
            prompt += traffic.tokens(21)
            assert traffic.send(prompt) == home


def test_a_chat_stays_too():
    traffic, chat = Traffic(2), (ChatMessage("user", "What is 2 + 2?"),)
    home = traffic.send(messages=chat)
    traffic.loads[home] = 40
    later = (*chat, ChatMessage("assistant", "4"), ChatMessage("user", "Why?" * 40))
    assert traffic.send(messages=later) == home
    assert traffic.send(messages=chat, adapter="other") != home


def test_a_group_spills_over_from_an_overloaded_replica():
    for max_sequences, kept in ((256, 64), (8, 8)):
        traffic = Traffic(2, max_sequences)
        prompt = traffic.tokens(100)
        assert [traffic.send(prompt) for _ in range(2 * kept)] == [0] * kept + [1] * kept


def test_a_long_shared_document_is_worth_a_longer_queue():
    traffic = Traffic(2)
    document = traffic.tokens(4000)
    assert {traffic.send(document + traffic.tokens(30)) for _ in range(10)} == {0}


def test_a_restarted_replica_holds_no_prefix():
    traffic = Traffic(2)
    prompt = traffic.tokens(100)
    assert traffic.send(prompt) == 0
    traffic.routing.forget(0)
    assert traffic.send(prompt) == 1


def test_the_oldest_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "_MAX_ENTRIES", 20)
    traffic = Traffic(2)
    old, *_, new = prompts = [traffic.tokens(64) for _ in range(9)]
    assert [traffic.send(prompt) for prompt in prompts][::8] == [0, 0]
    traffic.loads = {0: 5, 1: 0}
    assert (traffic.send(new), traffic.send(old)) == (0, 1)


def test_conversations_that_open_alike_stay_with_their_prompt():
    traffic = Traffic(2)
    prompt = traffic.tokens(31)
    home = traffic.send(prompt)
    traffic.loads[home] = 40
    assert {traffic.send((*prompt, 7, *traffic.tokens(30))) for _ in range(4)} == {home}
