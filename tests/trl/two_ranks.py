"""Run by `accelerate launch`. Each rank writes down what it saw."""

import json
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from accelerate import PartialState
from peft import LoraConfig
from torch.distributed.distributed_c10d import _set_pg_timeout

from rollout_client import RolloutClient
from rollout_client.trl import AsyncGRPOTrainer, GRPOTrainer
from rollout_grpc.core.control import SleepLevel
from tests.support import fork_server
from tests.trl import parts, sharded


def train(trainer, *, loses_weights=False):
    def drop_the_weights():
        if trainer.accelerator.is_main_process:
            trainer.rollout_client.sleep(SleepLevel.WEIGHTS)

    if loses_weights:
        trainer.add_callback(parts.AfterStep(1, drop_the_weights))
    trainer.train()
    with RolloutClient(trainer.args.rollout_server) as client:
        version = client.verify_weights(trainer.model, adapter=trainer.rollout_adapter or None)
    trainer.accelerator.wait_for_everyone()
    return {"steps": parts.steps(trainer), "version": version}


@contextmanager
def short_timeout():
    """Half a second stands for the default group's 30 minutes."""
    _set_pg_timeout(timedelta(seconds=0.5))
    yield
    _set_pg_timeout(timedelta(minutes=2))


class SlowBatch(GRPOTrainer):
    def _sample(self, *args):
        time.sleep(2)
        return super()._sample(*args)

    @short_timeout()
    def _generate_single_turn(self, *args):
        return super()._generate_single_turn(*args)


def slow_rollouts(prompts, trainer):
    time.sleep(2 * trainer.accelerator.is_main_process)
    return parts.rollouts(trainer.policy.generate([5, 6], n=len(prompts), max_tokens=4))


def main(model, address, folder):
    seen, batches = {}, []

    def reward(prompts, completion_ids, **_):
        batches.append([prompt[0]["content"] for prompt in prompts])
        return parts.low_ids(completion_ids)

    # Each rank has 6 rollouts, so the second group of 4 lies across the two.
    args = parts.grpo_config(folder, rollout_server=address, per_device_train_batch_size=6)
    lora = LoraConfig(r=4, target_modules="all-linear")
    seen["grpo"] = train(GRPOTrainer(model, reward, args, parts.prompts(), peft_config=lora))
    seen["batches"] = batches

    args = parts.config(
        folder, rollout_server=address, max_steps=6, max_staleness=1, weight_sync_steps=100
    )
    trainer = AsyncGRPOTrainer(model, parts.low_ids, args, parts.prompts())
    seen["async_grpo"] = train(trainer, loses_weights=True)

    args = parts.grpo_config(folder, rollout_server=address, max_steps=1)
    seen["slow"] = [train(SlowBatch(model, parts.low_ids, args, parts.prompts()))]
    trainer = GRPOTrainer(
        model, parts.low_ids, args, parts.prompts(), rollout_func=slow_rollouts, peft_config=lora
    )
    trainer.rollout_func = short_timeout()(trainer.rollout_func)
    seen["slow"].append(train(trainer))

    seen["sharded"] = {name: sharded.train(name, address, folder) for name in sharded.RUNS}
    seen["pushes"] = sharded.push(address)

    args = parts.grpo_config(folder, rollout_server="127.0.0.1:1", vllm_server_timeout=0.5)
    try:
        GRPOTrainer(model, reward, args, parts.prompts()).train()
    except Exception as error:
        seen["error"] = str(error)

    state = PartialState()
    seen["world"] = [state.backend, state.num_processes]
    Path(folder, f"{state.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    fork_server.start()
    with fork_server.in_place_of_spawn():
        main(*sys.argv[1:])
