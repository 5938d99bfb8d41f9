"""Both GRPO trainers under `accelerate launch`, with two CPU processes on gloo."""

import json
import os
import socket
import sys

import pytest

from tests.support.programs import ROOT, run
from tests.trl.parts import GAP


@pytest.fixture(scope="module")
def ranks(model_folder, address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
    )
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
