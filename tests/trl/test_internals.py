import math

import pytest
from trl.trainer import async_grpo_trainer as grpo

from rollout_client.trl import internals
from rollout_client.trl.internals import rows


def test_a_trl_whose_insides_moved_is_refused_by_name(monkeypatch):
    monkeypatch.delattr(grpo.AsyncRolloutLoop, "_init_kv_cap")
    monkeypatch.setattr(grpo.AsyncGRPOTrainer, "__init__", lambda self: None)
    with pytest.raises(
        ImportError, match=r"_init_kv_cap.*WeightTransferClient in AsyncGRPOTrainer"
    ):
        internals.require(
            grpo,
            {"AsyncRolloutLoop": "_post _init_kv_cap"},
            {"AsyncGRPOTrainer.__init__": "WeightTransferClient"},
        )


def test_versions_follow_the_trained_tokens_into_each_row():
    turns = [
        rows.VersionedTurn([1], [2, 3], [-0.1, -0.2], policy_versions=(4, 5)),
        rows.VersionedTurn([1, 2, 3, 9], [4, 5], [-0.3, -0.4], [0, 1], policy_versions=(6, 7)),
        grpo.TurnRecord([8], [6], [-0.5]),
    ]
    (first, fork), _ = rows.chain_with_versions(grpo.Rollout([], [], turns))

    assert first.policy_versions.tolist() == [4, 5, 7]
    assert first.old_log_probs == [0, -0.1, -0.2, 0, -0.3, -0.4]
    assert math.isnan(fork.policy_versions.item())
