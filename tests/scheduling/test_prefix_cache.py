import gc
import sys
import tracemalloc
from array import array

from rollout_grpc.scheduling.cache_manager import CacheManager
from rollout_grpc.scheduling.prefix_cache import PrefixCache
from rollout_grpc.scheduling.scheduler import Limits, Scheduler
from rollout_grpc.scheduling.sequence import Sequence


def filled(prompts, length, capacity=1 << 21):
    limits = Limits(sequences=1, step_tokens=64, step_logits=1)
    scheduler = Scheduler(CacheManager(capacity), limits)
    for first in range(prompts):
        scheduler.add(sequence := Sequence(range(first, first + length), length - 1))
        while scheduler.plan():
            pass
        scheduler.remove(sequence)
    return scheduler


def test_a_cached_token_costs_under_32_bytes():
    tracemalloc.start()
    scheduler = filled(200, 150)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scheduler.cache.used == 0
    assert size < 32 * 200 * 150


def test_a_commit_makes_as_few_calls_with_a_full_cache_as_with_one_prompt():
    def calls_in_a_reset(scheduler):
        calls = []
        gc.collect()  # Or finalizers might be counted.
        sys.setprofile(lambda *event: calls.append(event))
        scheduler.reset()
        sys.setprofile(None)
        return len(calls)

    assert calls_in_a_reset(filled(1000, 1000)) == calls_in_a_reset(filled(1, 1))


def test_the_slots_of_a_dropped_cache_are_used_again_before_untouched_ones():
    scheduler = filled(3, 10, capacity=100)
    assert min(scheduler.cache.allocate(5)) == 30
    scheduler.reset()
    assert sorted(scheduler.cache.allocate(30)) == [*range(30)]


def test_a_recurrent_state_stays_with_its_token_and_leaves_with_it():
    cache = PrefixCache(lambda slots: None)
    root, keys = cache.root(""), array("q", range(8))
    node = cache.insert(root, keys[:6], array("i", range(6)))
    node.state = "after six tokens"
    cache.release(cache.insert(node, keys[6:], array("i", [6, 7])))

    def state_after(length):
        found, slots = cache.match(root, keys[:length])
        cache.release(found)
        return len(slots), found.state

    assert [state_after(n) for n in (3, 6, 8)] == [(3, None), (6, node.state), (8, None)]
    cache.evict(2)
    assert state_after(8) == (6, "after six tokens")
    cache.evict(1)
    assert state_after(8) == (5, None)
