"""Chats with a real model at temperature 1. EPISODE_CHATS=64 runs many more."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.episodes.parts import assert_computes_only_new_tokens, oracle_row, running_rig, sampled

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = int(os.environ.get("EPISODE_CHATS", 4))


@pytest.fixture
def checkpoint(monkeypatch):
    from huggingface_hub import constants, snapshot_download

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    try:
        return snapshot_download(
            MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.*"]
        )
    except OSError as error:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{MODEL} cannot be downloaded: {error}")


def test_each_chat_of_three_turns_is_one_exact_row(checkpoint):
    with running_rig(checkpoint, max_model_len=256, kv_cache_tokens=CHATS * 128) as rig:

        def chat(seed):
            agent = rig.agent(seed=seed, temperature=1.0, max_tokens=12)
            agent.messages.append({"role": "system", "content": "Be odd."})
            for question in ("Invent a word.", "Another.", "Why?"):
                agent.say(question)
            return agent.close().rows

        with ThreadPoolExecutor(CHATS) as pool:
            rows = [row for rows in pool.map(chat, range(CHATS)) for row in rows]
    assert [len(row.turns) for row in rows] == [3] * CHATS
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    tokenizer, errors = AutoTokenizer.from_pretrained(checkpoint), []
    for row in rows:
        pairs = zip(sampled(row, "logprobs"), oracle_row(model, row), strict=True)
        errors += [abs(ours - right) for ours, right in pairs]
        assert_computes_only_new_tokens(row)
    odd = sum(list(r.token_ids) != tokenizer.encode(tokenizer.decode(r.token_ids)) for r in rows)
    print(f"{len(errors)} logprobs are within {max(errors):.0e}. Text would change {odd} rows.")
    assert max(errors) < 1e-3
