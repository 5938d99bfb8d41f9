"""Distils a larger model into a smaller one. The trainer starts a server for each of them."""

import argparse
from statistics import fmean
from typing import Any

from datasets import Dataset
from sums import task
from transformers import PrinterCallback, TrainerCallback, TrainerState

from rollout_client.trl import AsyncDistillationConfig, AsyncDistillationTrainer


class Divergences(TrainerCallback):
    """A step's figure is taken before the student learns from that step's samples."""

    def __init__(self) -> None:
        self.values: list[float] = []

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if "jsd" in (log := kwargs["logs"]):
            self.values.append(log["jsd"])
            print(f"step {state.global_step:2}   divergence {log['jsd']:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--teacher",
        default="HuggingFaceTB/SmolLM2-360M-Instruct",
        help="a model id, a folder, or the address of a running server",
    )
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--output", default="out/distill")
    options = parser.parse_args()
    if options.steps < 4:
        parser.error(f"--steps is {options.steps}, but must be at least 4")

    config = AsyncDistillationConfig(
        options.output,
        teacher_servers=options.teacher,
        learning_rate=options.learning_rate,
        max_steps=options.steps,
        max_completion_length=task.MAX_TOKENS,
        token_budget=256,
        max_staleness=2,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        log_level="error",
        disable_tqdm=True,
    )
    divergences = Divergences()
    prompts = Dataset.from_list(task.split()[0])
    trainer = AsyncDistillationTrainer(options.student, config, prompts, callbacks=[divergences])
    trainer.remove_callback(PrinterCallback)
    print("Starting the two servers and the worker", flush=True)
    trainer.train()
    trainer.save_model()

    first, last = fmean(divergences.values[:2]), fmean(divergences.values[-2:])
    print(f"Divergence per token: {first:.3f} in the first two steps, {last:.3f} in the last two.")
    print(f"The student is saved in {options.output}.")


if __name__ == "__main__":
    main()
