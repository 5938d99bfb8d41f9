"""Replicas on the trainer's devices, and verl's own placement, on a Ray that counts three GPUs."""

import psutil
import pytest
import ray
import torch
from models import oracle_logits, oracle_logprobs, tiny_model
from parts import PROMPT, PYTHON, HybridTrainer, client_of, generate, make_config
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.single_controller.ray.base import split_resource_pool
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager
from verl.workers.rollout.replica import get_rollout_replica_class

from rollout_client import InvalidRequestError, RolloutClient
from rollout_client.training import LocalServer

GPUS = 3


@pytest.fixture(scope="module")
def pool(cluster):
    return RayResourcePool([2], max_colocate_count=3)


def test_a_hybrid_replica_frees_its_weights_and_wakes_with_the_trainers(run, pool, folder):
    config = make_config(folder, tensor_model_parallel_size=2)
    ours = config.actor_rollout_ref
    trainer = RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(HybridTrainer), ours))
    servers = LLMServerManager.create(config, trainer)
    (replica,) = servers.get_replicas()
    engine = omega_conf_to_dataclass(ours.rollout.checkpoint_engine)
    manager, client = CheckpointEngineManager(engine, trainer, [replica]), client_of(replica)

    actor = psutil.Process(
        ray.get(replica.server_handle.__ray_call__.remote(lambda _: psutil.Process().pid))
    )
    (process,) = actor.children()
    assert len(set(process.environ()["CUDA_VISIBLE_DEVICES"].split(","))) == 2

    # verl gives no step when it only wakes a replica.
    for seed, step, version in [(1, 0, 0), (2, 7, 7), (2, None, 7)]:
        model = tiny_model(seed=seed)
        trainer.hold(model.state_dict())
        manager.sleep_replicas()
        assert client.info().sleep_level == 2
        manager.update_weights(step)
        params = {"logprobs": True, "temperature": 0.7, "top_k": -1, "max_tokens": 8}
        output = run(servers.get_client().generate("r", prompt_ids=PROMPT, sampling_params=params))
        assert output.extra_fields["global_steps"] == version
        expected = oracle_logprobs(model, PROMPT, output.token_ids, 0.7)
        assert output.log_probs == pytest.approx(expected, abs=2e-4)

    # The first rank's push fails, and the second is not left waiting in a collective.
    trainer.hold({"model.norm.weight": torch.ones(3)} | tiny_model(seed=3).model.state_dict())
    first, second = trainer.update_weights(8)
    ray.get(second)
    with pytest.raises(InvalidRequestError, match="shape"):
        ray.get(first)
    assert client.verify_weights(model) == 7

    ranks = process.children(recursive=True)
    ray.kill(replica.server_handle)
    for ended in [process, *ranks]:
        while ended.is_running() and ended.status() != psutil.STATUS_ZOMBIE:
            psutil.wait_procs([ended], 0.1)


def test_a_colocated_teacher_keeps_its_weights_in_sleep_and_scores_a_sequence(run, pool, folder):
    ours = make_config(folder).actor_rollout_ref
    teacher = get_rollout_replica_class("rollout_grpc")(
        0, ours.rollout, ours.model, is_teacher_model=True, name_suffix="math"
    )
    run(teacher.init_colocated(split_resource_pool(pool, 1)[0]))
    run(teacher.sleep())
    assert client_of(teacher).info().sleep_level == 1
    run(teacher.wake_up())

    tokens = [5, 6, 7, 8, 9]
    table = oracle_logits(tiny_model(), tokens[:1], tokens[1:]).log_softmax(-1)
    given = torch.tensor(tokens[1:])[:, None]
    for k, (logprobs, ids) in {0: (table.gather(1, given), given), 3: table.topk(3)}.items():
        call = generate(teacher.server_handle, tokens, prompt_logprobs=k, detokenize=False)
        fields = run(call).extra_fields
        assert fields["prompt_ids"] == [*ids.tolist(), [0] * max(k, 1)]
        assert torch.tensor(fields["prompt_logprobs"][:-1]) == pytest.approx(logprobs, abs=2e-4)


def test_verl_places_a_standalone_replica_that_uses_a_running_server(
    run, cluster, folder, tmp_path
):
    flags = ["--model", folder, "--dtype", "float32", "--device", "cpu", "--http-port", "0"]
    running = LocalServer(flags, tmp_path / "log", 600, python=PYTHON)
    try:
        running.wait_until_listening()
        ours = {"python": "null", "addresses": f"['{running.address}']"}
        ours["http_addresses"] = f"['{running.url}/v1']"
        config = make_config(folder, ours=ours, nnodes=1, n_gpus_per_node=1)

        # As in a trainer, the token comes from the environment of the job.
        @ray.remote(runtime_env={"env_vars": {"ROLLOUT_WRITE_TOKEN": running.write_token}})
        def job():
            servers = LLMServerManager.create(config)
            call = servers.server_handles[0].generate.remote(PROMPT, {"logprobs": True}, "r")
            return servers.get_addresses(), ray.get(call)

        addresses, output = ray.get(job.remote())
        assert addresses == [running.url.removeprefix("http://")]
        expected = oracle_logprobs(tiny_model(), PROMPT, output.token_ids)
        assert output.log_probs == pytest.approx(expected, abs=2e-4)
        with RolloutClient(running.address, token=running.token) as client:
            assert client.info().counters.generated_tokens == len(output.token_ids)
    finally:
        running.stop()
