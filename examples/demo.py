"""Trains a small model with TRL's AsyncGRPO, on a rollout server that the trainer starts."""

import argparse
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from sums import display, task
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback, TrainerState

from rollout_client.trl import AsyncGRPOConfig, AsyncGRPOTrainer


class Observer(TrainerCallback):
    """Shows each step, and tries the held-out prompts on the server before and after."""

    def __init__(
        self, trainer: AsyncGRPOTrainer, held_out: list[task.Row], status: display.Status
    ) -> None:
        self._trainer = trainer
        self._held_out = held_out
        self._status = status
        self.rewards: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.before = self._evaluate()
        self._status.phase("Training")

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "loss" in (log := kwargs["logs"]):
            self.rewards.append(log["reward_trained"])
            self._status.step(state.global_step, log)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.after = self._evaluate()

    def _evaluate(self) -> task.Evaluation:
        self._status.phase("Trying the held-out prompts")
        return task.evaluate(self._trainer.rollout_client, self._held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--output", type=Path, default=Path("out/demo"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}, but must be at least 1")

    started = time.monotonic()
    training, held_out = task.split()
    config = AsyncGRPOConfig(
        str(options.output),
        learning_rate=options.learning_rate,
        max_steps=options.steps,
        num_generations=8,
        max_completion_length=task.MAX_TOKENS,
        token_budget=256,
        max_staleness=2,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        log_level="error",
        disable_tqdm=True,
    )
    display.console.print(f"Loading {options.model}", markup=False)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    reward = task.SumReward(tokenizer.eos_token_id)
    trainer = AsyncGRPOTrainer(options.model, reward, config, Dataset.from_list(training))
    trainer.remove_callback(PrinterCallback)
    with display.Status(options.steps) as status:
        observer = Observer(trainer, held_out, status)
        trainer.add_callback(observer)
        status.phase("Starting the rollout server and the worker")
        trainer.train()

    display.print_results(observer.before, observer.after)
    plot = options.output / "reward.png"
    display.save_plot(observer.rewards, observer.before, observer.after, plot)
    display.console.print(
        f"\nDone in {time.monotonic() - started:.0f} s. Plot: {plot}", markup=False
    )


if __name__ == "__main__":
    main()
