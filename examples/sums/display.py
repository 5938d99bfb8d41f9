"""Progress while training; then the tables and the plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from sums.task import Evaluation

console = Console(highlight=False)
_MEASURES = {
    "reward": ("Reward", "{:.2f}"),
    "right": ("Accuracy", "{:.0%}"),
    "ended": ("Replies that end", "{:.0%}"),
    "tokens": ("Tokens per reply", "{:.1f}"),
}


class Status(Progress):
    """A bar at the foot of a terminal, under lines that a log file gets too."""

    def __init__(self, steps: int) -> None:
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            TimeElapsedColumn(),
        )
        super().__init__(*columns, console=console, transient=True, refresh_per_second=4)
        self._steps = steps
        self._task = self.add_task("", total=steps + 1)

    def phase(self, description: str) -> None:
        self.update(self._task, description=description)
        if not console.is_terminal:
            console.print(description)

    def step(self, step: int, log: dict[str, Any]) -> None:
        self.update(self._task, completed=step)
        console.print(
            f"step {step:2}/{self._steps}   reward {log['reward_trained']:.2f}   "
            f"staleness {log['sample/true_staleness_mean']:.1f}   "
            f"weight sync {log['perf/weight_sync_s']:.1f} s"
        )


def print_results(before: Evaluation, after: Evaluation) -> None:
    title = f"{len(before.groups)} held-out prompts, {len(before.groups[0])} samples of each"
    scores = Table("", "Before", "After", title=title, min_width=len(title) + 4)
    for measure, (label, style) in _MEASURES.items():
        scores.add_row(label, style.format(before.mean(measure)), style.format(after.mean(measure)))
    replies = Table("Prompt", "Before", "After", title="The first reply to the first prompts")
    for (old, *_), (new, *_) in zip(before.groups[:6], after.groups[:6], strict=True):
        replies.add_row(old.question, Text(repr(old.text)), Text(repr(new.text)))
    console.print("", scores, "", replies)


def save_plot(rewards: list[float], before: Evaluation, after: Evaluation, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    ends = [0, len(rewards)]
    axes.plot(range(1, len(rewards) + 1), rewards, marker=".", label="Training batches")
    axes.plot(ends, [before.mean("reward"), after.mean("reward")], "D", label="Held-out prompts")
    for step, result in zip(ends, (before, after), strict=True):
        label = f"{result.mean('reward'):.2f}\n{result.mean('right'):.0%} right"
        point = (step, result.mean("reward"))
        axes.annotate(label, point, (0, 9), textcoords="offset points", ha="center", color="C1")
    axes.set(title="AsyncGRPO on sums of two digits", xlabel="Step", ylabel="Reward", ylim=(0, 2.1))
    axes.margins(x=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=150)
