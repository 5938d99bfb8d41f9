"""Many calls at once, and the batches that are made from their results."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from rollout_client import InvalidRequestError, Sample, join_samples, to_batch
from rollout_grpc.core.episodes import EpisodeRow
from tests.support.models import oracle_logprobs
from tests.support.servers import wait_until

PROMPTS = [[5, 6, 7], "ab", [{"role": "user", "content": "Hi"}], [5, 6, 7], np.array([9, 8])]


def test_groups_come_in_order_and_are_those_of_single_calls(connect, server, client):
    lengths = [30, 2, 9, 30, 4]
    groups = connect(server.address).generate_many(
        iter(PROMPTS), n=2, seed=7, per_prompt=[{"max_tokens": n} for n in lengths]
    )
    for index, (prompt, group) in enumerate(zip(PROMPTS, groups, strict=True)):
        alone = client.generate(prompt, n=2, seed=7 + index, max_tokens=lengths[index])
        assert [sample.token_ids for sample in group] == [sample.token_ids for sample in alone]
    assert groups[0][0].token_ids != groups[3][0].token_ids
    assert connect(server.address).generate_many([]) == []


def test_scores_come_in_order_with_a_start_each(connect, server, model, capsys):
    rows, starts = [list(range(5, 200)), [9, 8, 7], [1, 2, 3, 4]], np.array([190, 1, 2])
    scores = connect(server.address).score_many(rows, start=starts, k=2, progress_bar=True)
    assert "/3" in capsys.readouterr().err
    for row, start, scored in zip(rows, starts, scores, strict=True):
        expected = oracle_logprobs(model, row[:start], row[start:])
        assert [p.logprob for p in scored.positions] == pytest.approx(expected, abs=2e-4)
    assert len(connect(server.address).score_many(rows)[1].positions) == 2
    assert not capsys.readouterr().err


def test_no_more_calls_are_under_way_than_allowed(connect, server, client):
    seen = []

    def abort_in_rounds():
        while sum(seen) < 8:
            wait_until(lambda: client.info().waiting_sequences == min(3, 8 - sum(seen)))
            seen.append(client.abort("bounded"))

    client.pause()
    watcher = threading.Thread(target=abort_in_rounds)
    watcher.start()
    try:
        many = connect(server.address).generate_many
        groups = many([[5, 6]] * 8, max_concurrency=3, request_id="bounded")
    finally:
        watcher.join()
        client.resume()
    assert seen == [3, 3, 2]
    assert [group[0].finish_reason for group in groups] == ["abort"] * 8


def test_a_failure_names_its_prompt_and_stops_the_others(connect, server, client):
    prompts = [[5, 6]] * 3 + [[5, 999]] + [[5, 6]] * 20
    client.pause()
    try:
        with pytest.raises(InvalidRequestError, match=r"(?s)999.*prompts\[3\]"):
            connect(server.address).generate_many(prompts, max_concurrency=8)
        wait_until(lambda: not client.info().waiting_sequences)
    finally:
        client.resume()


def test_wrong_arguments_are_refused_before_anything_is_sent(connect, scripted):
    many = connect(scripted.address)
    for call, reason in [
        (lambda: many.generate_many("a prompt"), "must be a list"),
        (lambda: many.generate_many([5, 6, 7]), r"prompts\[0\]"),
        (lambda: many.generate_many([[5], [-1]], max_concurrency=1), r"prompts\[1\]"),
        (lambda: many.generate_many([[5]], per_prompt=[{}, {}]), "2 entries"),
        (lambda: many.generate_many([[5]], per_prompt=[8]), "dicts of options"),
        (lambda: many.generate_many([[5]], seed=-1), "seed"),
        (lambda: many.generate_many([[5]], max_concurrency=0), "max_concurrency"),
        (lambda: many.score_many([[5, 6]], max_concurrency=10**6), "4,096"),
        (lambda: many.score_many([[5, 6], [5, 6]], start=[1]), "1 entries"),
        (lambda: many.score_many([[5, 6], [5]]), r"sequences\[1\]"),
    ]:
        with pytest.raises(InvalidRequestError, match=reason):
            call()
    assert not scripted.backend.requests


def test_a_batch_of_samples_lines_up_with_a_forward_pass(client, model):
    groups = client.generate_many(PROMPTS, n=2, max_tokens=6, seed=0)
    batch = to_batch(groups, pad_token_id=3, pad_to_multiple_of=16)
    assert batch.token_ids.shape == (len(batch), 32)
    assert batch.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert batch.entropies is batch.raw_logprobs is None
    for index, sample in enumerate(sample for group in groups for sample in group):
        tokens, mask = batch.token_ids[index], batch.loss_mask[index]
        real = batch.attention_mask[index]
        assert tuple(tokens[real]) == sample.prompt_token_ids + sample.token_ids
        assert set(tokens[~real]) == {3}
        assert tuple(tokens[mask]) == sample.token_ids
        expected = np.array([0, *oracle_logprobs(model, tokens[:1], tokens[1:])]) * mask
        assert batch.logprobs[index] == pytest.approx(expected, abs=2e-4)


def test_a_batch_takes_rows_beside_samples_and_refuses_what_is_neither():
    row = EpisodeRow(
        token_ids=(1, 2, 3, 4),
        loss_mask=(0, 1, 0, 1),
        logprobs=(0, -1, 0, -2),
        policy_versions=(0, 7, 0, 2**63),
        entropies=(0, 3, 0, 4),
        turns=(),
    )
    sample = Sample(
        prompt_token_ids=(5,), token_ids=(6,), logprobs=(-3,), policy_versions=(8,), entropies=(5,)
    )
    batch = to_batch([(row, row), sample, Sample(finish_reason="abort")])
    assert batch.groups.tolist() == [0, 0, 1, 2]
    assert batch.token_ids[1:].tolist() == [[1, 2, 3, 4], [5, 6, 0, 0], [0] * 4]
    assert batch.loss_mask[1:].tolist() == [[0, 1, 0, 1], [0, 1, 0, 0], [0] * 4]
    assert batch.logprobs[1:3].tolist() == [[0, -1, 0, -2], [0, -3, 0, 0]]
    assert batch.policy_versions[1:3].tolist() == [[0, 7, 0, 2**63], [0, 8, 0, 0]]
    assert batch.entropies[1:3].tolist() == [[0, 3, 0, 4], [0, 5, 0, 0]]
    for items, reason in [
        ([], "no samples"),
        ([replace(sample, prompt_token_ids=())], "return_prompt_token_ids"),
        ([row, replace(row, logprobs=(0,))], "item 1 differ in length"),
        ([[1, 2]], "int, where a sample or a row belongs"),
    ]:
        with pytest.raises(InvalidRequestError, match=reason):
            to_batch(items)


def test_an_aborted_sample_is_continued_with_the_same_tokens(client):
    prompt = [5, 6, 7]
    options = {"seed": 1, "ignore_eos": True, "top_p": 0.9, "repetition_penalty": 1.1}
    (whole,) = client.generate(prompt, max_tokens=40, **options)
    stream = client.stream(prompt, request_id="cut", **options)
    pieces = [next(stream)]
    client.abort("cut")
    (begun,) = join_samples([*pieces, *stream])
    # Where the abort falls is a race, and any earlier place would do as well.
    kept = begun.token_ids[:20]
    (rest,) = client.generate([*prompt, *kept], max_tokens=40 - len(kept), **options)
    assert kept + rest.token_ids == whole.token_ids
    assert rest.logprobs == pytest.approx(whole.logprobs[len(kept) :], abs=2e-4)
