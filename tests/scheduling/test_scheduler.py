"""Drives the scheduler against a model of the slot table, and of what each slot holds."""

import random
from collections import Counter

import pytest

from rollout_grpc.scheduling import hybrid_cache_manager
from rollout_grpc.scheduling.cache_manager import CacheManager
from rollout_grpc.scheduling.hybrid_cache_manager import HybridCacheManager
from rollout_grpc.scheduling.plan import EMPTY_STATE
from rollout_grpc.scheduling.scheduler import Limits, Scheduler
from rollout_grpc.scheduling.sequence import Sequence


class World:
    def __init__(self, seed, hybrid):
        self.rng = rng = random.Random(seed)
        capacity, snapshots = rng.choice([24, 40, 200]), rng.choice([0, 2, 20])
        self.states = {EMPTY_STATE: []}  # state: for each of its tokens, the weights and the token
        self.hybrid = hybrid
        self.limits = Limits(
            sequences=rng.choice([2, 6, 50]),
            step_tokens=rng.choice([1, 7, 64]),
            step_logits=rng.choice([1, 4, 64]),
        )
        self.cache = CacheManager(capacity)
        if hybrid:
            self.cache = HybridCacheManager(capacity, self.limits.sequences, snapshots)
        self.scheduler = Scheduler(self.cache, self.limits)
        self.commits = 0
        self.table = {}  # (row, position): slot, from the spans alone
        self.contents = {}  # slot: (the weights that it was filled under, the tokens up to it)
        self.kept = {}  # sequence: what its slots held when it was allowed to keep them
        self.not_before = {}
        self.unread = set()
        self.weights = {"": "initial base", "adapter": "initial adapter"}
        self.seen = Counter()

    def tokens(self, count):
        """Two tokens make common prefixes, and identical samples, frequent."""
        return self.rng.choices([0, 1], [4, 1], k=count)

    def may_run(self, sequence):
        return self.not_before[sequence] <= self.commits and sequence not in self.unread

    def arrive(self):
        tokens, scoring = self.tokens(self.rng.randint(1, 12)), self.rng.random() < 0.25
        first = self.rng.randrange(len(tokens)) if scoring else len(tokens) - 1
        namespace = self.rng.choice(["", "", "adapter"])
        for _ in range(self.rng.choice([1, 1, 3])):
            sequence = Sequence(tokens, first, namespace)
            self.not_before[sequence] = self.commits + (self.rng.random() < 0.1)
            sequence.max_length += 1 + (0 if scoring else self.rng.randint(0, 12))
            self.scheduler.add(sequence, held=not self.may_run(sequence))

    def cancel(self):
        if sequences := list(self.scheduler):
            self.scheduler.remove(self.rng.choice(sequences))
            self.seen["cancelled"] += 1

    def stop_reading(self):
        self.unread = {s for s in self.scheduler if self.rng.random() < 0.2}
        self.scheduler.review(self.scheduler, self.may_run)

    def commit(self):
        namespace = self.rng.choice([None, None, "adapter"])
        keep = self.rng.random() < 0.5
        self.scheduler.reset(namespace, lambda sequence: keep and sequence.started)
        self.commits, self.unread = self.commits + 1, set()
        for name in [namespace] if namespace else list(self.weights):
            self.weights[name] = f"{name} {self.commits}"
        self.kept = {s: [self.contents[slot] for slot in s.slots] for s in self.scheduler.running}
        self.seen["kept"] += len(self.kept)
        self.scheduler.review(self.scheduler, self.may_run)

    def step(self):
        before = self.scheduler.preemptions
        plan = self.scheduler.plan()
        self.seen["preempted"] += self.scheduler.preemptions - before
        assert sum(len(span.token_ids) for span in plan.values()) <= self.limits.step_tokens
        assert sum(span.logits for span in plan.values()) <= self.limits.step_logits
        written = [s for span in plan.values() for s in span.slots[::-1][: span.writes]]
        assert len(written) == len(set(written))
        for sequence, span in plan.items():  # In order: a span reads only what came before it.
            assert self.may_run(sequence)
            tokens = [*sequence.token_ids[: span.start], *span.token_ids]
            assert tokens[: len(sequence.token_ids)] == list(sequence.token_ids[: span.stop])
            for position, slot in enumerate(span.slots, span.stop - len(span.slots)):
                self.table[span.row, position] = slot
                if position >= span.stop - span.writes:
                    self.contents[slot] = self.weights[sequence.namespace], tokens[: position + 1]
            self.check_contents(
                sequence, [self.table[span.row, p] for p in range(span.stop)], tokens
            )
        if self.hybrid:
            self.run_states(plan)
        for sequence, span in plan.items():
            self.advance(sequence, span)
        return bool(plan)

    def run_states(self, plan):
        """The spans of a step run at the same time, so none may read what another writes."""
        targets = [span.states[1] for span in plan.values()]
        assert len(set(targets)) == len(targets)
        after = {}
        for sequence, span in plan.items():
            (source, target), weights = span.states, self.weights[sequence.namespace]
            assert source == target or source not in targets
            before = self.states[source]
            assert [token for _, token in before] == list(sequence.token_ids[: span.start])
            assert sequence.stale or all(each == weights for each, _ in before)
            after[target] = before + [(weights, token) for token in span.token_ids]
            self.seen["restored"] += source not in (target, EMPTY_STATE)
        assert EMPTY_STATE not in after
        self.states |= after
        assert max(self.states) <= self.cache.states

    def advance(self, sequence, span):
        if not span.logits:
            return
        assert span.stop - span.logits == sequence.logits_from
        sequence.started = True
        if span.stop > len(sequence.token_ids):
            right = self.rng.randrange(span.logits)
            sequence.token_ids += span.token_ids[1 : 1 + right]
            sequence.logits_from += 1 + right
            self.cache.cut(sequence, sequence.logits_from)
            self.seen["drafted"] += 1
        else:
            sequence.logits_from += span.logits
        if sequence.logits_from == len(sequence.token_ids):
            sequence.token_ids.extend(self.tokens(1))
            sequence.draft = self.tokens(self.rng.choice([0, 0, 3]))
        assert len(sequence.token_ids) <= sequence.max_length
        if len(sequence.token_ids) == sequence.max_length:
            self.scheduler.remove(sequence)
            self.seen["finished"] += 1

    def check_contents(self, sequence, slots, tokens):
        kept = self.kept[sequence][: len(slots)] if sequence.stale else []
        weights = self.weights[sequence.namespace]
        fresh = [(weights, list(tokens[: at + 1])) for at in range(len(kept), len(slots))]
        assert [self.contents[slot] for slot in slots] == kept + fresh

    def check_accounts(self):
        running = self.scheduler.running
        held = Counter(slot for sequence in self.scheduler for slot in sequence.slots)
        assert self.cache.used == len(held)
        assert all(0 <= slot < self.cache.capacity for slot in held)
        assert not any(s.slots for s in self.scheduler if s not in running)
        assert len({s.row for s in running} & {*range(self.limits.sequences)}) == len(running)
        for sequence in running:
            self.check_contents(sequence, sequence.slots, sequence.token_ids)
        self.seen["shared"] += sum(count > 1 for count in held.values())


@pytest.mark.parametrize("hybrid", [False, True], ids=["attention", "hybrid"])
def test_no_slot_or_state_is_leaked_shared_wrongly_or_reused_across_a_commit(hybrid, monkeypatch):
    monkeypatch.setattr(hybrid_cache_manager, "MIN_SNAPSHOT_TOKENS", 3)
    seen = Counter()
    for seed in range(70):
        world = World(seed, hybrid)
        events = [world.arrive, world.step, world.cancel, world.commit, world.stop_reading]
        for event in world.rng.choices(events, [4, 20, 1, 1, 1], k=200):
            event()
            world.check_accounts()
        world.commit()
        while world.step():
            pass
        assert not list(world.scheduler), f"seed {seed} is stuck"
        assert sorted(world.cache.allocate(world.cache.capacity)) == [*range(world.cache.capacity)]
        seen += world.seen
    for event in (
        "cancelled",
        "kept",
        "preempted",
        "shared",
        "finished",
        "restored" if hybrid else "drafted",
    ):
        assert seen[event] > 100


@pytest.fixture
def scheduler():
    return Scheduler(CacheManager(20), Limits(sequences=8, step_tokens=64, step_logits=8))


def prompt(token, length):
    return Sequence([token] * length, length - 1)


def test_a_large_request_is_not_overtaken_by_small_ones(scheduler):
    first, large, small = (prompt(token, length) for token, length in enumerate([8, 15, 1]))
    for sequence in (first, large, small):
        scheduler.add(sequence)
    assert list(scheduler.plan()) == [first]
    scheduler.remove(first)
    assert set(scheduler.plan()) == {large, small}


def test_the_oldest_prompt_gets_half_of_a_step_and_the_shortest_get_the_rest():
    scheduler = Scheduler(CacheManager(9000), Limits(sequences=8, step_tokens=64, step_logits=8))
    sequences = [prompt(token, length) for token, length in enumerate([900, 800, 100, 10])]
    for sequence in sequences:
        scheduler.add(sequence)
    scheduler.plan()
    assert [sequence.computed for sequence in sequences] == [32, 0, 22, 10]


def test_a_decode_step_carries_one_token_and_one_slot_whatever_the_context(scheduler):
    sequence = prompt(1, 15)
    scheduler.add(sequence)
    scheduler.plan()
    sequence.token_ids.append(2)
    sequence.logits_from += 1
    (span,) = scheduler.plan().values()
    assert (span.start, list(span.token_ids), len(span.slots)) == (15, [2], 1)


def test_the_prefix_that_was_used_longest_ago_is_evicted_first(scheduler):
    def cached_tokens(token):
        sequence = prompt(token, 8)
        scheduler.add(sequence)
        scheduler.plan()
        cached = sequence.cached_tokens
        scheduler.remove(sequence)
        return cached

    assert [cached_tokens(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 7, 0, 7, 4]
