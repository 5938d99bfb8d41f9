"""What the tests hand to a trainer. It is a module, because TRL's worker imports it by name."""

import asyncio
import json
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl.chat_template_utils import qwen3_template
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord

from rollout_client import AsyncRolloutClient, RolloutClient, WeightMismatchError
from rollout_client.trl import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer
from tests.support.models import VOCAB_SIZE, oracle_logprobs, tiny_model, tiny_tokenizer

TOOL_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + (message.content or '') }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}"
    "{% endfor %}"
    "{{ '<|im_end|>\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)


GAP = "sampling/sampling_logp_difference/max"
TOKENS = list(range(40, 60))
# Precision and the device are left to the defaults, which must suit a CPU.
SETTINGS = {
    "max_steps": 2,
    "learning_rate": 1e-3,
    "max_completion_length": 8,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "vllm_server_timeout": 120,
}


def config(folder, **changes):
    settings = SETTINGS | {"num_generations": 4, "token_budget": 96, "max_staleness": 2}
    return AsyncGRPOConfig(str(folder), **settings | changes)


def grpo_config(folder, **changes):
    settings = SETTINGS | {"num_generations": 4, "per_device_train_batch_size": 8}
    return GRPOConfig(str(folder), **settings | changes)


def train_async_grpo(model_folder, address, folder, **changes):
    """Trains for three steps, and checks what must hold against any server."""
    args = config(folder, **{"rollout_server": address, "max_steps": 3} | changes)
    trainer = AsyncGRPOTrainer(model_folder, low_ids, args, prompts())
    trainer.train()
    assert steps(trainer)[0][GAP] < 1e-3
    assert_serves_what_was_trained(address, trainer, model_folder)
    return trainer


def make_trainer(kind, model, folder, peft_config=None, **changes):
    """For three steps, each large enough to show in the logprobs."""
    changes = {"max_steps": 3, "learning_rate": 0.01} | changes
    given = {"train_dataset": prompts(), "peft_config": peft_config}
    if not isinstance(model, str):
        given["processing_class"] = tiny_tokenizer()
    if kind == "sync":
        args = grpo_config(folder, **changes)
        return GRPOTrainer(model, low_ids, args, eval_dataset=prompts(4), **given)
    if kind == "async":
        return AsyncGRPOTrainer(model, low_ids, config(folder, **changes), **given)
    from tests.trl import distilling

    return distilling.Recording(model, distilling.config(folder, **changes), **given)


def train_and_compare(trainer):
    """At the last step the server must score as a plain forward pass of the trained model does."""
    seen = []

    def score():
        seen.append(logprobs_of(trainer.policy.score_top_k(TOKENS)))

    trainer.add_callback(AfterStep(1, score))
    trainer.add_callback(AfterStep(3, score))
    trainer.train()
    trainer.model.set_attn_implementation("eager")
    with torch.compiler.set_stance("force_eager"):
        expected = oracle_logprobs(trainer.model.eval(), TOKENS[:1], TOKENS[1:])
    first, last = seen
    assert last == pytest.approx(expected, abs=1e-3)
    assert first != pytest.approx(expected, abs=0.02)


def snapshot_of(trainer):
    model = tiny_model()
    model.load_state_dict(trainer.model.state_dict())
    return model


def logprobs_of(scores):
    return [position.logprob for position in scores.positions]


def rollouts(group):
    """What a `rollout_func` returns, for samples of the prompt [5, 6]."""
    return {
        "prompt_ids": [[5, 6]] * len(group),
        "completion_ids": [list(sample.token_ids) for sample in group],
        "logprobs": [list(sample.logprobs) for sample in group],
    }


def assert_serves_what_was_trained(address, trainer, model_folder):
    with RolloutClient(address) as client:
        client.verify_weights(trainer.model)
        with pytest.raises(WeightMismatchError):
            client.verify_weights(model_folder)


def prompts(count=64):
    rows = [{"prompt": [{"role": "user", "content": f"Say {row}"}]} for row in range(count)]
    return Dataset.from_list(rows)


def steps(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def low_ids(completion_ids, **_):
    return [-float(np.mean(ids)) / VOCAB_SIZE for ids in completion_ids]


def constant(completions, **_):
    return [1.0] * len(completions)


def fingerprint(completion_ids, **_):
    """It tells completions apart, for as long as they differ."""
    return [float(hash(tuple(ids)) % 1000) / 1000 for ids in completion_ids]


def read_the_tool(completions, **_):
    """A script gives every rollout the same words, and TRL drops groups with equal rewards."""
    expected = ["assistant", "tool", "assistant"], "doubled 42", "It is 42."
    return [
        10.0 * (([m["role"] for m in turns], turns[1]["content"], turns[2]["content"]) == expected)
        + index / 1000
        for index, turns in enumerate(completions)
    ]


def tool_tokenizer():
    """Each spare id is a whole tool call, so that a random model calls tools."""
    tokenizer = tiny_tokenizer()
    for number in range(VOCAB_SIZE - len(tokenizer)):
        call = {"name": ["double", "count"][number % 2], "arguments": {"number": number}}
        tokenizer.add_tokens(f"<tool_call>{json.dumps(call)}</tool_call>")
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.response_template = qwen3_template
    return tokenizer


def double(number: int) -> str:
    """Doubles a number.

    Args:
        number: The number.
    """
    return f"doubled {2 * number}"


def saw_doubling(completions, **_):
    return [
        float(any(m["role"] == "tool" and m["content"].startswith("doubled") for m in completion))
        for completion in completions
    ]


class Counter:
    def reset(self, **_):
        self._total = 0
        return " and count"

    def count(self, number: int) -> int:
        """Adds a number to the total.

        Args:
            number: The number.
        """
        self._total += number
        return self._total

    def get_reward(self):
        return self._total / 100


def write_note(folder, **note):
    with Path(folder, "notes.jsonl").open("a") as file:
        print(json.dumps(note), file=file)


def read_notes(folder):
    return [json.loads(line) for line in Path(folder, "notes.jsonl").read_text().splitlines()]


class UsersLoop(AsyncRolloutLoop):
    """Written against TRL alone. It notes what it sees in the output folder."""

    async def setup(self):
        self._note(event="setup")
        try:
            await self._post("/v1/completions", {}, 1)
        except RuntimeError as error:
            self._note(event="post", refusal=str(error))

    async def close(self):
        self._note(event="close")

    def filter_prompt(self, row_index, row, epoch):
        self._note(event="prompt", row=row_index)
        return True

    async def generate_one_turn(self, prompt_ids):
        turn = await super().generate_one_turn(prompt_ids)
        self._note(event="turn", candidates=[len(mask) for mask in turn.output_sampling_mask])
        return turn

    async def generate_one(self, prompt, tools, group_id=0):
        rollout = await super().generate_one(prompt, tools, group_id)
        return replace(rollout, reward=low_ids([rollout.completion_ids])[0])

    def _note(self, **note):
        write_note(self.config.output_dir, **note)


class NotingTurns(AsyncRolloutLoop):
    """It runs one rollout at a time, so that the server's counters are each turn's own."""

    async def setup(self):
        self._client = AsyncRolloutClient(self.config.rollout_server)
        self._alone = asyncio.Lock()

    async def generate_one(self, *args, **kwargs):
        async with self._alone:
            return await super().generate_one(*args, **kwargs)

    async def generate_one_turn(self, prompt_ids):
        before = (await self._client.info()).counters
        turn = await super().generate_one_turn(prompt_ids)
        cached = (await self._client.info()).counters.cached_prompt_tokens
        note = {
            "prompt": len(prompt_ids),
            "sampled": len(turn.output_ids),
            "cached": cached - before.cached_prompt_tokens,
        }
        write_note(self.config.output_dir, **note)
        return turn


class OutsideLoop(AsyncRolloutLoop):
    """Like an outside agent, it has a client of its own and names no adapter."""

    async def setup(self):
        self._client = AsyncRolloutClient(self.config.rollout_server)

    async def generate_one_turn(self, prompt_ids):
        (sample,) = await self._client.generate(prompt_ids, max_tokens=4)
        return TurnRecord(prompt_ids, list(sample.token_ids), list(sample.logprobs))


class AfterStep(TrainerCallback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step_end(self, args, state, *_, **__):
        if state.global_step == self._step:
            self._action()


class AtTrainEnd(TrainerCallback):
    def __init__(self, action):
        self._action = action

    def on_train_end(self, *_, **__):
        self._action()


def train_fork_and_wait(model_folder, folder, pipe):
    """Its fork stands for a dataset worker, which holds copies of the trainer's pipes."""

    def fork_and_wait():
        if fork := os.fork():
            pipe.send(fork)
        time.sleep(300)
        os._exit(0)

    callbacks = [AfterStep(1, fork_and_wait)]
    AsyncGRPOTrainer(model_folder, low_ids, config(folder), prompts(), callbacks=callbacks).train()
