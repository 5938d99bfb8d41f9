"""verl's own trainer, from its command line: GRPO on two FSDP ranks, with a hybrid replica."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import ray
from parts import make_overrides

GPUS = 2
STEPS = 8


def compute_score(solution_str, **_):
    return sum(map(str.isascii, solution_str)) / max(1, len(solution_str))


def test_it_learns_and_every_step_samples_from_the_trainers_weights(cluster, folder, tmp_path):
    row = {"data_source": "letters", "reward_model": {"ground_truth": ""}}
    rows = [row | {"prompt": [{"role": "user", "content": str(n)}]} for n in range(4 * STEPS)]
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    variables = {
        "VERL_USE_EXTERNAL_MODULES": "cpu_platform",
        "VERL_ENGINE_DEVICE": "cuda",
        "VERL_FILE_LOGGER_PATH": str(tmp_path / "metrics"),
    }
    actor = {
        "strategy": "fsdp2",
        "use_torch_compile": False,
        "fsdp_config.use_torch_compile": False,
        "fsdp_config.mixed_precision.param_dtype": "fp32",
        "optim.lr": 1e-2,
        "ppo_mini_batch_size": 4,
        "ppo_micro_batch_size_per_gpu": 32,
    }
    options = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": tmp_path / "rows.parquet",
        "data.val_files": tmp_path / "rows.parquet",
        "data.train_batch_size": 4,
        "data.dataloader_num_workers": 0,
        "actor_rollout_ref.model.use_remove_padding": False,
        "actor_rollout_ref.model.override_config.attn_implementation": "sdpa",
        **{f"actor_rollout_ref.actor.{key}": value for key, value in actor.items()},
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": __file__,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "trainer.logger": "[file]",
        "trainer.n_gpus_per_node": 2,
        "trainer.total_training_steps": STEPS,
        "trainer.val_before_train": False,
        "ray_kwargs.ray_init.address": ray.get_runtime_context().gcs_address,
        **{f"ray_kwargs.ray_init.runtime_env.env_vars.{k}": v for k, v in variables.items()},
    }
    rollout = {"agent.num_workers": 1, "log_prob_micro_batch_size_per_gpu": 32, "n": 16}
    overrides = make_overrides(
        folder,
        *(f"++{key}={value}" for key, value in options.items()),
        tensor_model_parallel_size=2,
        response_length=8,
        **rollout,
    )
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True)

    steps = [json.loads(line)["data"] for line in (tmp_path / "metrics").read_text().splitlines()]
    gaps = [step["training/rollout_probs_diff_max"] for step in steps]
    rewards = [step["critic/score/mean"] for step in steps]
    print(f"Largest gaps between probabilities: {gaps}\nRewards: {rewards}")
    assert gaps == pytest.approx([0] * STEPS, abs=1e-4)
    assert rewards[-1] > rewards[0] + 0.1
