"""Real runs of TRL's asynchronous distillation trainer and its worker."""

import pytest
from peft import LoraConfig

from rollout_client import RolloutClient
from rollout_client.trl import AsyncDistillationTrainer
from rollout_grpc.core.errors import PreconditionError
from tests.support.models import save_checkpoint, tiny_model, tiny_tokenizer
from tests.support.servers import running_server
from tests.trl import parts
from tests.trl.distilling import Recording, config
from tests.trl.parts import prompts, steps

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture(scope="module")
def teacher(model_folder):
    """It serves the model that the student starts as."""
    with running_server(model_folder) as server:
        yield server.address


def test_a_teacher_equal_to_the_student_gives_no_loss(model_folder, address, teacher, tmp_path):
    args = config(tmp_path, rollout_server=address, teacher_servers=teacher, max_steps=1)
    trainer = AsyncDistillationTrainer(model_folder, args, prompts())
    trainer.train()
    (step,) = steps(trainer)
    assert abs(step["loss"]) < 1e-5
    assert step["sampling/startup_logprob_gap"] < 1e-3


def test_each_row_is_scored_by_the_teacher_that_it_names(
    model, model_folder, address, teacher, tmp_path, own_servers
):
    """One is an address. The trainer serves the other, which has more rows of padding."""
    larger = tiny_model("qwen3", seed=1, vocab_size=304)
    larger.lm_head.weight.data[300:] = 0
    teachers = {"same": teacher, "larger": save_checkpoint(larger, tmp_path / "larger")}
    args = config(
        tmp_path,
        rollout_server=address,
        teacher_servers=teachers,
        teacher_server_flags="--max-model-len 64",
        teacher_temperature=0.7,
        teacher_top_k=4,
        max_steps=3,
        learning_rate=1e-6,
        # Fewer than are trained on, so that the faster teacher cannot fill every step.
        max_concurrent_rollouts=2,
    )
    rows = prompts().add_column("teacher_id", ["same", "larger"] * 32)
    trainer = Recording(model_folder, args, rows)
    trainer.train()

    assert trainer.check_scores(model, larger) == {0, 1}
    same, other = (
        [step[f"teacher/{key}/jsd"] for step in steps(trainer) if step[f"teacher/{key}/token_frac"]]
        for key in teachers
    )
    assert max(map(abs, same)) < 1e-5 < 0.1 < min(other)
    parts.assert_serves_what_was_trained(address, trainer, model_folder)
    assert own_servers[-1].args[-2:] == ["--max-model-len", "64"]
    assert own_servers[-1].poll() is not None


def test_a_student_in_memory_trains_an_adapter(address, teacher, client, tmp_path):
    args = config(tmp_path, rollout_server=address, teacher_servers=teacher, learning_rate=0.02)
    lora = LoraConfig(r=4, target_modules="all-linear")
    student = tiny_model(seed=2)
    trainer = AsyncDistillationTrainer(student, args, prompts(), tiny_tokenizer(), peft_config=lora)
    trainer.train()
    assert steps(trainer)[0]["grad_norm"] > 0
    assert client.verify_weights(trainer.model, adapter=trainer.rollout_adapter) == 3
    assert client.verify_weights(tiny_model(seed=2)) == 0


@pytest.mark.parametrize("served", [False, True], ids=["folder", "address"])
def test_a_teacher_with_another_vocabulary_is_refused_at_the_start(
    served, model, model_folder, address, tmp_path
):
    """It has as many tokens, but two have changed places."""
    folder = save_checkpoint(model, tmp_path / "other")
    tokens = tmp_path / "other/tokenizer.json"
    swapped = tokens.read_text().replace("im_end", "\0").replace("im_start", "im_end")
    tokens.write_text(swapped.replace("\0", "im_start"))

    def train(teacher):
        args = config(tmp_path, rollout_server=address, teacher_servers=teacher)
        with pytest.raises(PreconditionError, match=r"teacher 'default' .* another vocabulary"):
            AsyncDistillationTrainer(model_folder, args, prompts()).train()

    if served:
        with running_server(folder) as server:
            train(server.address)
    else:
        train(folder)


def test_the_students_own_server_is_no_teacher(model_folder, address, tmp_path):
    args = config(tmp_path, rollout_server=address, teacher_servers=f"grpc://{address}")
    with pytest.raises(PreconditionError, match="student's own server"):
        AsyncDistillationTrainer(model_folder, args, prompts()).train()


def test_a_teacher_whose_weights_change_ends_the_run(
    model, model_folder, address, teacher, tmp_path
):
    args = config(tmp_path, rollout_server=address, teacher_servers=teacher, max_steps=50)
    with RolloutClient(teacher) as client:
        meddling = parts.AfterStep(1, lambda: client.push_weights(model))
        trainer = AsyncDistillationTrainer(model_folder, args, prompts(), callbacks=[meddling])
        with pytest.raises(RuntimeError, match="began the run at version 0, and is now at 1"):
            trainer.train()
