"""Both clients against a real server process, with a plain forward pass as the oracle."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout_client import (
    DeadlineExceededError,
    DType,
    FinishReason,
    InvalidRequestError,
    WeightMismatchError,
    join_samples,
)
from tests.support.models import (
    VOCAB_SIZE,
    oracle_logits,
    oracle_logprobs,
    tiny_model,
    tiny_tokenizer,
)
from tests.support.servers import wait_until

PROMPT = list(range(20, 60))


def test_a_group_has_the_models_logprobs(server, connect, model):
    client = connect(server.address)
    version = client.info().policy_version
    group = client.generate(PROMPT, n=4, max_tokens=9, temperature=0.6, seed=1, ignore_eos=True)
    assert [sample.index for sample in group] == [0, 1, 2, 3]
    for sample in group:
        right = oracle_logprobs(model, PROMPT, sample.token_ids, 0.6)
        assert sample.logprobs == pytest.approx(right, abs=2e-4)
        assert sample.policy_versions == (version,) * 9
        assert (sample.finish_reason, sample.prompt_tokens) == (FinishReason.LENGTH, 40)
    with pytest.raises(dataclasses.FrozenInstanceError):
        group[0].text = ""


def test_a_stream_joins_to_the_same_samples(server, connect):
    client = connect(server.address)
    options = {"n": 2, "max_tokens": 40, "seed": 2, "top_k": 5, "top_logprobs": 2}
    options |= {"return_sampling_mask": True, "ignore_eos": True}
    streamed = join_samples(client.stream("Hi", **options))
    for got, whole in zip(streamed, client.generate("Hi", **options), strict=True):
        assert (got.token_ids, got.text) == (whole.token_ids, whole.text)
        assert [len(mask) for mask in got.sampling_masks] == [5] * 40
        assert [len(top.logprobs) for top in got.top_logprobs] == [2] * 40


def test_chat_text_and_ids_are_one_prompt(client):
    chat = [{"role": "user", "content": "Où?"}]
    text = tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompts = (chat, text, tiny_tokenizer()(text, return_tensors="pt").input_ids)
    assert len({client.generate(p, max_tokens=8, seed=3)[0].token_ids for p in prompts}) == 1


def test_scores_are_the_models(server, connect, model):
    scores = connect(server.address).score_top_k(PROMPT, k=3, start=30, temperature=2.0)
    table = torch.log_softmax(oracle_logits(model, PROMPT[:30], PROMPT[30:]) / 2, dim=-1)
    for position, row, token in zip(scores.positions, table, PROMPT[30:], strict=True):
        assert position.logprob == pytest.approx(row[token].item(), abs=2e-4)
        assert position.rank == (row > row[token]).sum() + 1
        assert list(position.top.token_ids) == row.topk(3).indices.tolist()


def test_weights_are_pushed_and_verified(server, connect, model):
    client, other = connect(server.address), tiny_model(seed=1)
    try:
        update = client.push_weights(other, policy_version=41)
        assert client.verify_weights(other) == 41
        with pytest.raises(WeightMismatchError, match="embed_tokens"):
            client.verify_weights(model)
        (sample,) = client.generate(PROMPT, max_tokens=4, min_policy_version=update.policy_version)
        assert set(sample.policy_versions) == {41}
        right = oracle_logprobs(other, PROMPT, sample.token_ids)
        assert sample.logprobs == pytest.approx(right, abs=2e-4)
    finally:
        client.push_weights(model)


def test_threads_share_one_client(client):
    def sample(seed):
        return client.generate(PROMPT, max_tokens=8, seed=seed)[0].token_ids

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(sample, range(16))) == [sample(seed) for seed in range(16)]


def test_the_servers_limits_are_told_and_held(server, connect):
    client = connect(server.address)
    info = client.wait_until_ready()
    assert (info.dtype, info.vocab_size, info.max_model_len) == (DType.FLOAT32, VOCAB_SIZE, 512)
    with pytest.raises(InvalidRequestError, match=r"513.*512"):
        client.generate([1] * 513)


def test_calls_that_are_given_up_leave_no_load(server, connect):
    client = connect(server.address)
    pieces = client.stream(PROMPT, n=8, ignore_eos=True)
    next(pieces)
    pieces.close()
    with pytest.raises(DeadlineExceededError):
        client.generate(PROMPT, min_policy_version=2**60, timeout=0.1)

    def load():
        info = client.info()
        return info.running_sequences + info.waiting_sequences + info.kv_cache_tokens_used

    wait_until(lambda: load() == 0)
