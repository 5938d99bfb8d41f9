"""The examples and the manual's scripts, each run as the main program, on tiny models."""

import re
import runpy
import sys

import pytest

from rollout_client import RolloutClient, WeightMismatchError
from tests.support.models import END_OF_TURN, save_checkpoint, tiny_model, tiny_tokenizer
from tests.support.pages import blocks
from tests.support.programs import ROOT
from tests.support.servers import running_server
from tests.trl.parts import GAP

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    # Replies must end now and then, or every reward is 0 and there is nothing to train on.
    model = tiny_model(tie_word_embeddings=False)
    model.lm_head.weight.data[END_OF_TURN] *= 4
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token  # GOLD wants one, as SmolLM2 has.
    return save_checkpoint(model, tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [str(part) for part in (script, *arguments)])
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def run_page(run, checkpoint, tmp_path):
    def run_page(page, number, changes=None):
        example = blocks((ROOT / "docs" / page).read_text(), "python")[number]
        for old, new in (changes or {}).items():
            assert old in example
            example = example.replace(old, new)
        script = tmp_path / "train.py"
        script.write_text(re.sub(r"HuggingFaceTB/[\w-]+", checkpoint, example))
        return run(script)

    return run_page


@pytest.mark.parametrize(
    ("page", "number", "metric", "times"),
    [
        ("trl.md", 0, "sample/true_staleness_max", 2),
        ("grpo.md", 0, GAP, 1),
        ("grpo.md", 2, "sample/true_staleness_mean", 1),
        ("distillation.md", 0, "sample/true_staleness_mean", 1),
        ("distillation.md", 1, "'jsd'", 2),
    ],
)
def test_the_manuals_script_trains(page, number, metric, times, run_page):
    assert run_page(page, number).count(metric) == times


def test_the_manuals_agent_trains_a_lora_on_exact_tokens(run_page):
    lora = "peft_config=__import__('peft').LoraConfig(r=4, target_modules='all-linear')"
    changes = {
        "rollout_func=rollouts": f"rollout_func=rollouts, {lora}",
        "max_tokens=8": "max_tokens=8, seed=8 * trainer.state.global_step + len(batch['logprobs'])",
        "max_steps=2": "max_steps=3, logging_steps=1, learning_rate=0.02, temperature=0.7",
    }
    output = run_page("grpo.md", 1, changes)
    gaps, norms = (re.findall(rf"'{name}': '?([\d.e-]+)", output) for name in (GAP, "grad_norm"))
    assert [float(gap) < 1e-3 for gap in gaps] == [True] * 3
    assert min(map(float, norms)) > 0


def test_the_demo_shows_no_change_at_a_learning_rate_of_zero(run, checkpoint, tmp_path):
    flags = "--model", checkpoint, "--steps", 2, "--learning-rate", 0
    output = run(ROOT / "examples/demo.py", *flags)
    before, after = re.search(r"Reward\W+([\d.]+)\W+([\d.]+)", output).groups()
    assert float(before) == float(after) > 0
    assert "step  2/2" in output
    assert (tmp_path / "out/demo/reward.png").read_bytes().startswith(b"\x89PNG")


def test_distilling_lowers_the_divergence(run, checkpoint, model_folder, tmp_path):
    flags = "--student", checkpoint, "--teacher", model_folder, "--learning-rate", 0.01
    output = run(ROOT / "examples/distill.py", *flags)
    first, last = re.search(r"([\d.]+) in the first .* ([\d.]+) in the last", output).groups()
    assert float(last) < 0.8 * float(first)
    assert (tmp_path / "out/distill/model.safetensors").exists()


def test_the_plain_loop_raises_the_reward(run, checkpoint, tmp_path):
    with running_server(checkpoint) as server, RolloutClient(server.address) as client:
        flags = "--server", server.address, "--model", checkpoint, "--learning-rate", 0.003
        output = run(ROOT / "examples/grpo_loop.py", *flags, "--steps", 8)
        with pytest.raises(WeightMismatchError):
            client.verify_weights(checkpoint)
    rewards, ratios = zip(*re.findall(r"reward ([\d.]+) +ratio ([\d.]+)", output), strict=True)
    assert float(rewards[-1]) > float(rewards[0]) + 0.2
    assert list(map(float, ratios)) == pytest.approx([1] * 8, abs=1e-3)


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
