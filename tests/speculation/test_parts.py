"""The lookup, the history and the two estimates, each by itself."""

import random
from array import array

import pytest

from rollout_grpc.speculation.estimates import Acceptance, StepCost
from rollout_grpc.speculation.history import SAMPLES_PER_PROMPT, History
from rollout_grpc.speculation.lookup import MAX_DRAFT, Corpus, Evidence


def guesses(context, *runs):
    context = array("q", context)
    return list(Corpus([*(array("q", run) for run in runs), context]).guesses(context))


def draft(context, *runs):
    return [guess.token_id for guess in guesses(context, *runs)]


def test_a_draft_follows_the_longest_match_to_the_end_of_its_run():
    assert draft([1, 2, 3], [9, 3, 7], [1, 2, 3, 4, 5], [8, 3, 7]) == [4, 5]
    assert draft([1], [0, 1], [2, 3]) == []
    assert draft([5, 6, 5]) == [6, 5]
    assert draft([0], range(100)) == list(range(1, 1 + MAX_DRAFT))


def test_equal_matches_vote_and_the_evidence_says_how():
    assert guesses([1, 2], [1, 2, 3, 5], [1, 2, 3, 5, 6], [1, 2, 4]) == [
        (3, Evidence(2, repeated=True, disputed=True)),
        (5, Evidence(3, repeated=True, disputed=False)),
        (6, Evidence(4, repeated=False, disputed=False)),
    ]


def test_an_old_match_is_found_behind_many_of_its_last_token():
    assert draft([1, 2], [1, 2, 3], [2, 9] * 5000) == [3]


def test_the_history_keeps_the_latest_within_its_capacity():
    history = History(capacity=10_000)
    for number in range(3000):
        for key in ("often", number):
            history.add(key, array("q", [number] * 20))
        assert history.size <= 10_000
    assert [tokens[0] for tokens in history["often"]] == [*range(3000)][-SAMPLES_PER_PROMPT:]
    assert (len(history[0]), len(history[2999])) == (0, 1)


def test_acceptance_follows_what_is_observed():
    acceptance, rng, evidence = Acceptance(), random.Random(0), Evidence(3, False, False)
    for rate in (0.9, 0.2):
        for _ in range(1000):
            acceptance.observe(evidence, rng.random() < rate)
        assert acceptance[evidence] == pytest.approx(rate, abs=0.06)


@pytest.mark.parametrize(("per_row", "not_overlapped"), [(0.005, 1.4), (0.5, 1.0)])
def test_a_steps_cost_is_learnt_through_noise_and_drift(per_row, not_overlapped):
    cost, rng = StepCost(cheap_rows=12), random.Random(0)
    for step in range(1500):
        rows, serial = rng.randint(2, 12), rng.random() < 0.5
        seconds = (1 + per_row * rows) * not_overlapped**serial * (1 + step / 100)
        cost.observe(rows, seconds * rng.lognormvariate(0, 0.1), serial=serial)
    learnt = cost(8, serial=True) / cost(2, serial=False)
    assert learnt == pytest.approx((1 + per_row * 8) / (1 + per_row * 2) * not_overlapped, rel=0.12)
