"""TRL's own HTTP requests against the server's HTTP port, with the weights over gRPC."""

import pytest
from peft import LoraConfig
from trl.trainer import async_grpo_trainer as grpo

from rollout_client.trl import AsyncDistillationTrainer, AsyncGRPOTrainer
from rollout_grpc.core.errors import PreconditionError
from tests.support.models import save_checkpoint, tiny_model
from tests.support.servers import running_server
from tests.trl import distilling, parts
from tests.trl.parts import GAP, low_ids, prompts, steps

pytestmark = pytest.mark.usefixtures("forked_workers")


def with_url(server):
    server.url = server.wait_for(r"^HTTP on (\S+)")[1]
    return server


@pytest.fixture(scope="module")
def student(model_folder):
    with running_server(model_folder, "--http-port", "0") as server:
        yield with_url(server)


@pytest.fixture(scope="module")
def teacher_model():
    return tiny_model(seed=3)


@pytest.fixture(scope="module")
def teacher(teacher_model, tmp_path_factory):
    folder = save_checkpoint(teacher_model, tmp_path_factory.mktemp("teacher"))
    with running_server(folder, "--http-port", "0") as server:
        yield with_url(server)


def over_http(server):
    return {
        "transport": "http",
        "rollout_server": server.address,
        "vllm_server_base_url": server.url,
    }


@pytest.mark.parametrize("top_k", [0, 5])
def test_trls_unmodified_loop_trains(top_k, student, model_folder, tmp_path):
    args = parts.config(tmp_path, **over_http(student), top_k=top_k, temperature=0.7)
    trainer = AsyncGRPOTrainer(model_folder, low_ids, args, prompts())
    trainer.rollout_worker.transport = "vllm"  # So the child runs not one line of ours.

    def shorten_the_farewell():
        """TRL's own child cannot exit while samples are queued, and gets 15 s to try."""
        child = trainer.rollout_worker._process
        child.join = lambda timeout, join=child.join: join(0.2)

    trainer.add_callback(parts.AtTrainEnd(shorten_the_farewell))
    trainer.train()

    assert trainer.rollout_worker._loop_cls is grpo.AsyncRolloutLoop
    first = steps(trainer)[0]
    assert first[GAP] < 1e-3
    assert first["grad_norm"] > 0
    assert (first["sampling/sampler_mass"] > 0.999) == bool(top_k)
    parts.assert_serves_what_was_trained(student.address, trainer, model_folder)


def test_the_trainers_own_server_is_guarded_and_outlasts_a_restart(
    model_folder, tmp_path, own_servers
):
    """The trainer's weights are not its checkpoint's, so a sample from that would show."""
    own_servers.clear()
    args = parts.config(
        tmp_path,
        transport="http",
        top_k=5,
        max_steps=6,
        learning_rate=1e-6,
        max_staleness=1,
        weight_sync_steps=100,
    )
    trainer = AsyncGRPOTrainer(
        model_folder,
        low_ids,
        args,
        prompts(),
        callbacks=[parts.AfterStep(1, lambda: own_servers[0].kill())],
        peft_config=LoraConfig(r=4, target_modules="all-linear"),
    )
    trainer.model.get_input_embeddings().weight.data.mul_(-1)
    trainer.train()

    assert steps(trainer)[0][GAP] < 1e-3
    assert [step[GAP] < 0.05 for step in steps(trainer)] == [True] * 6
    assert [process.poll() for process in own_servers] == [-9, 0]


def test_trls_distillation_worker_samples_and_scores(
    student, teacher, teacher_model, model_folder, tmp_path
):
    args = distilling.config(
        tmp_path,
        **over_http(student),
        teacher_server_urls={"over_http": teacher.url},
        teacher_servers={"over_grpc": teacher.address},
        teacher_temperature=0.7,
        # Fewer than are trained on, so that the faster teacher cannot fill every step.
        max_concurrent_rollouts=2,
    )
    rows = prompts().add_column("teacher_id", ["over_http", "over_grpc"] * 32)
    trainer = distilling.Recording(model_folder, args, rows)
    trainer.train()

    assert trainer.check_scores(teacher_model, teacher_model) == {0, 1}
    parts.assert_serves_what_was_trained(student.address, trainer, model_folder)


def test_a_teacher_at_a_url_must_have_the_students_vocabulary(student, teacher, tmp_path):
    args = distilling.config(tmp_path, **over_http(student), teacher_server_urls={"a": teacher.url})
    with pytest.raises(PreconditionError, match=r"teacher 'a' .* another vocabulary"):
        AsyncDistillationTrainer(tiny_model(), args, prompts(), parts.tool_tokenizer()).train()


def test_the_students_own_url_is_no_teacher(student, model_folder, tmp_path):
    args = distilling.config(tmp_path, **over_http(student), teacher_server_urls={"a": student.url})
    with pytest.raises(PreconditionError, match="student's own server"):
        AsyncDistillationTrainer(model_folder, args, prompts()).train()


def test_a_url_that_is_not_the_servers_own_is_refused(student, teacher, model_folder, tmp_path):
    for url, reason in ((teacher.url, "is another server"), ("http://127.0.0.1:1", "--http-port")):
        args = parts.config(tmp_path, **over_http(student) | {"vllm_server_base_url": url})
        with pytest.raises(PreconditionError, match=reason):
            AsyncGRPOTrainer(model_folder, low_ids, args, prompts()).train()
