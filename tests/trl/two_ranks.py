"""Run by `accelerate launch`. Each rank writes down what it saw."""

import json
import sys
from pathlib import Path

from accelerate import PartialState
from peft import LoraConfig

from rollout_client import RolloutClient
from rollout_client.trl import AsyncGRPOTrainer, GRPOTrainer
from rollout_grpc.core.control import SleepLevel
from tests.trl import parts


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

    args = parts.grpo_config(folder, rollout_server="127.0.0.1:1", vllm_server_timeout=0.5)
    try:
        GRPOTrainer(model, reward, args, parts.prompts()).train()
    except Exception as error:
        seen["error"] = str(error)

    state = PartialState()
    seen["world"] = [state.backend, state.num_processes]
    Path(folder, f"{state.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
