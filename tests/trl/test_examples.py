"""The demo and the manual's example, each as a user would run it, on a tiny model."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.models import END_OF_TURN, save_checkpoint, tiny_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def runs(folder):
    """Both at once, because most of their time goes on imports, on one core."""
    # Replies must end now and then, or every reward is 0 and there is nothing to train on.
    model = tiny_model(tie_word_embeddings=False)
    model.lm_head.weight.data[END_OF_TURN] *= 4
    checkpoint = save_checkpoint(model, folder / "model")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trl.md").read_text(), re.DOTALL)
    script = folder / "train.py"
    script.write_text(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", checkpoint))

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, result.stderr
        return result.stdout

    demo = ROOT / "examples/demo.py", "--model", checkpoint, "--steps", 2, "--learning-rate", 0
    with ThreadPoolExecutor() as pool:
        return {"manual": pool.submit(run, script), "demo": pool.submit(run, *demo)}


def test_the_manuals_example_trains(runs):
    assert runs["manual"].result().count("sample/true_staleness_max") == 2


def test_the_demo_shows_no_change_at_a_learning_rate_of_zero(runs, folder):
    output = runs["demo"].result()
    before, after = re.search(r"Reward\W+([\d.]+)\W+([\d.]+)", output).groups()
    assert float(before) == float(after) > 0
    assert "step  2/2" in output
    assert (folder / "out/demo/reward.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def task(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from sums import task

    return task


def test_the_demo_never_trains_on_a_held_out_sum(task):
    training, held_out = (
        [tuple(sorted(re.findall(r"\d", row["prompt"][-1]["content"]))) for row in rows]
        for rows in task.split()
    )
    assert (len(training), len(held_out)) == (65, 16)
    assert not set(training) & set(held_out)


def test_the_demo_rewards_the_last_number_and_an_early_end(task):
    texts = ["3 + 4 = 7", "7 + 10 = 17", "It is 7", "Seven"]
    completions = [[{"content": text}] for text in texts]
    ids = [[1] * 7 + [0], [1] * 7 + [0], [1] * 16, [1] * 16]
    assert task.SumReward(0)(completions, ids, total=[7] * 4) == [1.75, 0.75, 1, 0]
