"""Drives the scheduler against a model of the cache that records what each slot holds."""

import random
from collections import Counter

import pytest

from rollout_grpc.scheduling.plan import NO_SLOT
from rollout_grpc.scheduling.scheduler import Scheduler
from rollout_grpc.scheduling.sequence import Sequence
from rollout_grpc.scheduling.slots import SlotPool


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.pool = SlotPool(rng.choice([24, 40, 200]))
        self.limits = {
            "max_sequences": rng.choice([2, 6, 50]),
            "max_step_tokens": rng.choice([1, 7, 64]),
            "max_step_logits": rng.choice([1, 4, 64]),
        }
        self.scheduler = Scheduler(self.pool, **self.limits)
        self.commits = 0
        self.contents = {}  # slot: (the weights that it was filled under, the tokens up to it)
        self.kept = {}  # sequence: what its slots held when it was allowed to keep them
        self.final_length = {}
        self.not_before = {}
        self.weights = {"": "initial base", "adapter": "initial adapter"}
        self.seen = Counter()

    def arrive(self):
        # Two tokens make common prefixes, and identical samples, frequent.
        tokens = self.rng.choices([0, 1], [4, 1], k=self.rng.randint(1, 12))
        scoring = self.rng.random() < 0.25
        first = self.rng.randrange(len(tokens)) if scoring else len(tokens) - 1
        sequence = Sequence(tokens, first, self.rng.choice(["", "", "adapter"]))
        self.not_before[sequence] = self.commits + (self.rng.random() < 0.1)
        self.final_length[sequence] = len(tokens) + (0 if scoring else self.rng.randint(0, 12))
        self.scheduler.add(sequence)

    def cancel(self):
        if sequences := list(self.scheduler):
            self.scheduler.remove(self.rng.choice(sequences))
            self.seen["cancelled"] += 1

    def commit(self):
        namespace = self.rng.choice([None, None, "adapter"])
        self.scheduler.reset(namespace, keep_started=self.rng.random() < 0.5)
        self.commits += 1
        for name in [namespace] if namespace else list(self.weights):
            self.weights[name] = f"{name} {self.commits}"
        self.kept = {s: [self.contents[slot] for slot in s.slots] for s in self.scheduler.running}
        self.seen["kept"] += len(self.kept)

    def step(self):
        before = set(self.scheduler.running)
        plan = self.scheduler.plan(lambda sequence: self.not_before[sequence] <= self.commits)
        self.seen["preempted"] += len(before & set(self.scheduler.waiting))
        assert sum(len(span.token_ids) for span in plan.values()) <= self.limits["max_step_tokens"]
        assert sum(span.logits for span in plan.values()) <= self.limits["max_step_logits"]
        written = [slot for span in plan.values() for slot in span.writes if slot != NO_SLOT]
        assert len(written) == len(set(written))
        for sequence, span in plan.items():
            assert span.token_ids == sequence.token_ids[span.start : len(span.slots)] != []
            assert self.not_before[sequence] <= self.commits
            for position, slot in enumerate(span.writes, span.start):
                if slot != NO_SLOT:
                    self.contents[slot] = self.content(sequence, position)
            self.check_contents(sequence)
        self.check_accounts()
        for sequence, span in plan.items():
            self.advance(sequence, span)
        return bool(plan)

    def advance(self, sequence, span):
        if span.logits:
            assert len(span.slots) - span.logits == sequence.logits_from
        sequence.logits_from += span.logits
        if sequence.logits_from == self.final_length[sequence]:
            self.scheduler.remove(sequence)
            self.seen["finished"] += 1
        elif sequence.logits_from == len(sequence.token_ids):
            sequence.token_ids += self.rng.choices([0, 1], [4, 1])

    def content(self, sequence, position):
        return self.weights[sequence.namespace], sequence.token_ids[: position + 1]

    def check_contents(self, sequence):
        kept = self.kept[sequence] if sequence.stale else []
        fresh = range(len(kept), len(sequence.slots))
        right = kept + [self.content(sequence, position) for position in fresh]
        assert [self.contents[slot] for slot in sequence.slots] == right

    def check_accounts(self):
        held = Counter(slot for sequence in self.scheduler for slot in sequence.slots)
        assert self.pool.used == len(held)
        assert all(0 <= slot < self.pool.capacity for slot in held)
        assert not any(sequence.slots for sequence in self.scheduler.waiting)
        assert len(self.scheduler.running) <= self.limits["max_sequences"]
        for sequence in self.scheduler.running:
            self.check_contents(sequence)
        self.seen["shared"] += sum(count > 1 for count in held.values())


def test_no_slot_is_leaked_shared_wrongly_or_reused_across_a_commit():
    seen = Counter()
    for seed in range(120):
        world = World(seed)
        events = [world.arrive, world.step, world.cancel, world.commit]
        for event in world.rng.choices(events, [8, 20, 1, 1], k=250):
            event()
            world.check_accounts()
        world.commit()
        while world.step():
            pass
        assert not list(world.scheduler), f"seed {seed} is stuck"
        everything = [world.pool.allocate(None) for _ in range(world.pool.capacity)]
        assert sorted(everything) == list(range(world.pool.capacity))
        seen += world.seen
    for event in ("cancelled", "kept", "preempted", "shared", "finished"):
        assert seen[event] > 100


@pytest.fixture
def scheduler():
    return Scheduler(SlotPool(20), max_sequences=8, max_step_tokens=64, max_step_logits=8)


def test_a_large_request_is_not_overtaken_by_small_ones(scheduler):
    first, large, small = (Sequence([i] * n, n - 1) for i, n in enumerate([8, 15, 1]))
    for sequence in (first, large, small):
        scheduler.add(sequence)
    assert list(scheduler.plan()) == [first]
    scheduler.remove(first)
    assert list(scheduler.plan()) == [large, small]


def test_the_prefix_that_was_used_longest_ago_is_evicted_first(scheduler):
    def cached_tokens(token):
        sequence = Sequence([token] * 8, 7)
        scheduler.add(sequence)
        scheduler.plan()
        scheduler.remove(sequence)
        return sequence.cached_tokens

    assert [cached_tokens(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 7, 0, 7, 4]
