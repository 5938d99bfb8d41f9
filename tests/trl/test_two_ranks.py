"""Both GRPO trainers under `accelerate launch`, whole and sharded, on two gloo processes."""

import json
import os
import sys

import pytest

from tests.support.programs import ROOT, run
from tests.trl import sharded
from tests.trl.parts import GAP


@pytest.fixture(scope="module")
def ranks(model_folder, address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 0"
    run(
        [sys.executable, *launch.split(), "tests/trl/two_ranks.py", model_folder, address, folder],
        cwd=ROOT,
        env={
            "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
            "CUDA_VISIBLE_DEVICES": "",
        },
    )
    seen = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    assert [rank["world"] for rank in seen] == [["gloo", 2]] * 2
    return seen


def test_grpo_gives_each_rank_the_completions_of_its_own_prompts(ranks):
    main, other = ranks
    assert [step[GAP] < 1e-3 for step in main["grpo"]["steps"]] == [True] * 2
    assert main["grpo"]["steps"][0]["grad_norm"] > 0
    assert main["batches"][0][-1] == other["batches"][0][0] != other["batches"][0][-1]
    assert main["grpo"]["version"] == other["grpo"]["version"] == 3


def test_async_grpo_sends_lost_weights_again_while_both_ranks_wait(ranks):
    main, other = (rank["async_grpo"] for rank in ranks)
    assert main["steps"][0][GAP] < 1e-3
    assert main["steps"][0]["grad_norm"] > 0
    assert len(main["steps"]) == 6
    assert main["version"] == other["version"] == 3


def test_every_rank_learns_why_a_run_ended(ranks):
    main, other = (rank["error"] for rank in ranks)
    assert "Gave up after 0.5 s" in main
    assert other == f"The main process failed with UnavailableError: {main}"


def test_the_other_ranks_wait_for_a_batch_that_outlasts_the_groups_timeout(ranks):
    for run_ in ranks[0]["slow"]:
        assert [step[GAP] < 1e-3 for step in run_["steps"]] == [True]


@pytest.mark.parametrize("name", sharded.RUNS)
def test_a_callback_on_one_rank_samples_from_a_sharded_model(name, ranks):
    main, other = (rank["sharded"][name] for rank in ranks)
    assert main["share"] + other["share"] == pytest.approx(1, abs=0.01)
    served, expected = main["logprobs"]
    assert served == pytest.approx(expected, abs=1e-3)
    assert [step["grad_norm"] > 0 for step in main["steps"]] == [True] * 3
    if name == "fsdp2-between-syncs":
        assert ["cannot send them alone" in refusal for refusal in main["samples"][:2]] == [
            True
        ] * 2
    else:
        assert main["samples"] == [2, 3, 4]


@pytest.mark.parametrize("name", sharded.RUNS)
def test_under_fsdp2_every_rank_is_a_sender(name, ranks):
    senders = [rank["sharded"][name]["senders"] for rank in ranks]
    assert senders == ([2, 2] if name.startswith("fsdp2") else [1, 0])


def test_a_lora_under_fsdp2_is_pushed_merged_while_it_has_gradients(ranks):
    assert ranks[0]["pushes"] == [100, 101, 102, 103, 104]
