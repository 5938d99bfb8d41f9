"""Servers that are killed in the middle of a run."""

import contextlib
import logging
import threading

import pytest
from peft import LoraConfig

from rollout_client import RolloutClient
from rollout_client.trl import AsyncGRPOTrainer, GRPOTrainer
from rollout_grpc.core.errors import UnavailableError
from tests.support.models import save_checkpoint, tiny_model
from tests.support.servers import running_server, wait_until
from tests.trl import distilling, parts
from tests.trl.parts import GAP, AfterStep, low_ids, prompts, steps

pytestmark = pytest.mark.usefixtures("forked_workers")


class Restartable(contextlib.ExitStack):
    """Its checkpoint is not the trainer's, so a sample from it would be off by whole nats."""

    def __init__(self, folder):
        super().__init__()
        self._folder = save_checkpoint(tiny_model(seed=7), folder)
        self._server = self.enter_context(running_server(self._folder))
        self.address = self._server.address

    def kill(self):
        kill(self._server.process)

    def restart(self):
        self.kill()
        port = self.address.rpartition(":")[2]
        self._server = self.enter_context(running_server(self._folder, "--port", port))


def kill(process):
    process.kill()
    process.wait()


@pytest.fixture
def restartable(tmp_path):
    with Restartable(tmp_path / "served") as server:
        yield server


@pytest.mark.parametrize(
    ("lora", "sync_steps"), [(True, 1), (False, 100)], ids=["adapter_at_a_sync", "while_waiting"]
)
def test_async_grpo_outlasts_a_restart(
    lora, sync_steps, restartable, model_folder, tmp_path, caplog
):
    args = parts.config(
        tmp_path,
        rollout_server=restartable.address,
        max_steps=8,
        learning_rate=1e-6,
        max_staleness=1,
        weight_sync_steps=sync_steps,
    )
    trainer = AsyncGRPOTrainer(
        model_folder,
        low_ids,
        args,
        prompts(),
        callbacks=[AfterStep(1, restartable.restart)],
        peft_config=LoraConfig(r=4, target_modules="all-linear") if lora else None,
    )
    with caplog.at_level(logging.WARNING):
        trainer.train()

    assert [step[GAP] < 0.05 for step in steps(trainer)] == [True] * 8
    assert caplog.text.count("has restarted. It has the weights again") == 1
    with RolloutClient(restartable.address) as client:
        assert client.info().counters.finished_samples > 0
        version = client.verify_weights(trainer.model, adapter=trainer.rollout_adapter or None)
    # Weights that have moved on since the last sync are not sent under its label.
    assert version == (9 if sync_steps == 1 else 3)


def test_a_server_that_stays_away_ends_the_run_with_the_reason(restartable, model_folder, tmp_path):
    def kill_and_lose_patience():
        """In the config, so short a timeout would also limit every call until now."""
        restartable.kill()
        trainer._link.server._timeout = 1

    address, callbacks = restartable.address, [AfterStep(1, kill_and_lose_patience)]
    args = parts.config(tmp_path, rollout_server=address, max_steps=50, weight_sync_steps=100)
    trainer = AsyncGRPOTrainer(model_folder, low_ids, args, prompts(), callbacks=callbacks)
    with pytest.raises(UnavailableError, match=f"Gave up after 1 s.*{address}"):
        trainer.train()
    assert trainer.rollout_worker._process is None


def test_the_trainers_own_student_and_teacher_are_started_again(
    model, model_folder, tmp_path, own_servers
):
    own_servers.clear()
    args = distilling.config(tmp_path, teacher_servers=model_folder, max_steps=8, max_staleness=1)
    callbacks = [AfterStep(1, lambda: [kill(process) for process in own_servers])]
    trainer = distilling.Recording(model_folder, args, prompts(), callbacks=callbacks)
    trainer.add_callback(
        parts.AtTrainEnd(lambda: trainer.rollout_client.verify_weights(trainer.model))
    )
    trainer.train()

    assert len(steps(trainer)) == 8
    assert trainer.check_scores(model) == {0}
    assert [process.poll() for process in own_servers] == [-9, -9, 0, 0]


def test_grpo_outlasts_the_death_of_its_own_server_in_the_middle_of_a_batch(
    model_folder, tmp_path, own_servers
):
    own_servers.clear()
    args = parts.grpo_config(tmp_path, max_steps=3, learning_rate=0.01)
    trainer = GRPOTrainer(model_folder, low_ids, args, prompts())

    def kill_once_asked():
        wait_until(lambda: trainer.rollout_client.info().waiting_sequences)
        kill(own_servers[0])

    def hold_the_next_batch():
        trainer.rollout_client.pause()
        threading.Thread(target=kill_once_asked).start()

    trainer.add_callback(AfterStep(1, hold_the_next_batch))
    trainer.train()

    assert [step[GAP] < 1e-3 for step in steps(trainer)] == [True] * 3
    assert [process.poll() for process in own_servers] == [-9, 0]


def test_an_own_server_that_keeps_dying_ends_the_run(model_folder, tmp_path, own_servers):
    own_servers.clear()
    trainer = GRPOTrainer(model_folder, low_ids, parts.grpo_config(tmp_path), prompts())
    with pytest.raises(UnavailableError, match="died 4 times") as failure, trainer._connected():  # noqa: PT012
        while True:
            kill(own_servers[-1])
            trainer._link.server.wait()
    assert "exited with status -9" in failure.value.__notes__[0]
