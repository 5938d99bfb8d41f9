"""The server's sampling options in a synchronous trainer, and what each does to GRPO's loss."""

import dataclasses
import logging
import re

import pytest

from rollout_client.trl import GRPOTrainer, RLOOConfig, RLOOTrainer
from rollout_grpc.core.generation import SamplingParams
from tests.support.models import END_OF_TURN
from tests.trl import parts
from tests.trl.parts import GAP, grpo_config, low_ids, prompts, steps

# For each option, a value and whether the correction stays without a top_k, and with one.
OPTIONS = {
    "max_tokens": (4, True, True),
    "seed": (1, True, True),
    "stop": (["a"], True, True),
    "stop_token_ids": ([5], True, True),
    "ignore_eos": (True, True, True),
    "skip_special_tokens": (False, True, True),
    "include_stop_str_in_output": (True, True, True),
    "top_k": (5, True, True),
    "top_p": (0.5, False, True),
    "min_p": (0.5, False, True),
    "min_tokens": (2, False, True),
    "bad_words": (["a"], False, True),
    "allowed_token_ids": ([5, 6], False, True),
    "json_schema": ({"type": "integer"}, False, True),
    "regex": ("a+", False, True),
    "choices": (["a", "b"], False, True),
    "temperature": (0.5, False, False),
    "repetition_penalty": (1.5, False, False),
    "presence_penalty": (1.0, False, False),
    "frequency_penalty": (1.0, False, False),
    "logit_bias": ({5: 1.0}, False, False),
}


def test_each_option_of_the_server_is_taken_and_settles_the_correction(tmp_path):
    assert OPTIONS.keys() == {field.name for field in dataclasses.fields(SamplingParams)}
    for name, (value, *expected) in OPTIONS.items():
        configs = [grpo_config(tmp_path, generation_kwargs={name: value}, top_k=k) for k in (0, 9)]
        assert [args.vllm_importance_sampling_correction for args in configs] == expected, name
        if name not in ("stop_token_ids", "ignore_eos"):
            assert configs[0]._sampling_options([])[name] == value


@pytest.fixture
def train(model_folder, address, tmp_path):
    """Gives the trainer, and the ids and the text of each completion."""

    def train(kind=GRPOTrainer, **changes):
        def reward(completion_ids, completions, **_):
            ids.extend(completion_ids)
            texts.extend(completion[0]["content"] for completion in completions)
            return low_ids(completion_ids)

        ids, texts, changes = [], [], {"rollout_server": address, "max_steps": 1} | changes
        if kind is GRPOTrainer:
            args = grpo_config(tmp_path, **changes)
        else:
            args = RLOOConfig(str(tmp_path), **parts.SETTINGS | changes)
        trainer = kind(model_folder, reward, args, prompts())
        trainer.train()
        return trainer, ids, texts

    return train


@pytest.mark.parametrize("top_k", [0, 50])
def test_a_format_trains_with_a_ratio_of_one_or_with_none(top_k, train):
    kwargs = {"structured_outputs": {"regex": "[0-9]{3}"}, "top_k": top_k}
    trainer, ids, texts = train(generation_kwargs=kwargs, mask_truncated_completions=True)
    assert all(re.fullmatch("[0-9]{3}", text) for text in texts)
    assert {completion[-1] for completion in ids} <= set(trainer.eos_token_ids)
    (step,) = steps(trainer)
    assert step["grad_norm"] > 0
    assert step[GAP] < 1e-3 if top_k else GAP not in step


@pytest.mark.parametrize("kind", [GRPOTrainer, RLOOTrainer])
@pytest.mark.parametrize(("option", "length"), [({"min_tokens": 3}, 4), ({"ignore_eos": True}, 8)])
def test_the_end_of_sequence_can_be_put_off(kind, option, length, train):
    _, ids, _ = train(kind, generation_kwargs={"logit_bias": {END_OF_TURN: 100}} | option)
    assert [(len(completion), completion[-1]) for completion in ids] == [(length, END_OF_TURN)] * 8


def test_a_seed_changes_the_samples_and_leaves_a_group_varied(train):
    first, again, other = (train(generation_kwargs={"seed": seed})[1] for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(map(tuple, first))) == 8


def test_a_stop_that_trl_takes_for_truncation_is_warned_of(train, caplog):
    with caplog.at_level(logging.WARNING):
        train(generation_kwargs={"stop": "a"}, mask_truncated_completions=True)
    assert caplog.text.count("left out of the loss") == 1
