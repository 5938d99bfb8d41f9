"""What the tests hand to a trainer. It is a module, because TRL's worker imports it by name."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from datasets import Dataset
from transformers import TrainerCallback
from trl.chat_template_utils import qwen3_template
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from rollout_client.trl import AsyncGRPOConfig
from tests.support.models import VOCAB_SIZE, tiny_tokenizer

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


def config(folder, **changes):
    """It leaves precision and the device to the defaults, which must suit a CPU."""
    settings = {
        "max_steps": 2,
        "learning_rate": 1e-3,
        "num_generations": 4,
        "max_completion_length": 8,
        "token_budget": 96,
        "max_staleness": 2,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "vllm_server_timeout": 120,
    }
    return AsyncGRPOConfig(str(folder), **settings | changes)


def prompts(count=64):
    rows = [{"prompt": [{"role": "user", "content": f"Say {row}"}]} for row in range(count)]
    return Dataset.from_list(rows)


def steps(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def low_ids(completion_ids, **_):
    return [-float(np.mean(ids)) / VOCAB_SIZE for ids in completion_ids]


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


class UsersLoop(AsyncRolloutLoop):
    """Written against TRL alone. It notes what it sees in the output folder."""

    async def setup(self):
        self._notes = Path(self.config.output_dir, "notes.jsonl")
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
        with self._notes.open("a") as file:
            print(json.dumps(note), file=file)


class AtTrainEnd(TrainerCallback):
    def __init__(self, action):
        self._action = action

    def on_train_end(self, *_, **__):
        self._action()
