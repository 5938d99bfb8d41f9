"""Chooses how to run a model, and refuses one that would not be served exactly."""

from array import array
from collections.abc import Callable

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.plan import Span
from rollout_grpc.model.flat_runner import FlatRunner
from rollout_grpc.model.runner import Context, Runner
from rollout_grpc.model.tuning import Tuning, tune

_FAMILIES = ("llama", "qwen2", "qwen3", "gpt2")


def check_config(config: PreTrainedConfig) -> None:
    """Refuses what a short comparison could miss, because it shows only in long sequences."""
    if config.model_type not in _FAMILIES:
        raise StartupError(
            f"A {config.model_type!r} model cannot be served exactly. "
            f"The families that can are {', '.join(_FAMILIES)}."
        )
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "")
    if "dynamic" in rope or rope == "longrope":
        raise StartupError(
            f"A model with {rope!r} rotary scaling cannot be served exactly: "
            "one sequence's length would change the positions of its whole batch."
        )


def choose_runner(
    model: PreTrainedModel, *, portable: bool, deterministic: bool, progress: Callable[[str], None]
) -> Runner:
    """The fastest runner that reproduces the model's own forward pass."""
    trial = _Trial(model)
    if not portable:
        tuning = tune(model, deterministic=deterministic)
        runner = FlatRunner(model, tuning)
        if trial.passes(runner):
            return runner
        progress("The tuned routes do not reproduce this model's logits; using the portable ones.")
        tuning.undo()
    runner = FlatRunner(model, Tuning())
    if not trial.passes(runner):
        raise StartupError(
            "This model cannot be served exactly: "
            "its logits in a batch differ from those of its own forward pass."
        )
    return runner


class _Trial:
    """Two sequences with a common prefix, in two ragged steps."""

    def __init__(self, model: PreTrainedModel) -> None:
        vocab_size = model.get_input_embeddings().weight.shape[0]
        tokens = torch.randint(vocab_size, (12,), generator=torch.Generator().manual_seed(0))
        self._tokens: list[int] = tokens.tolist()
        self._sequences = list(range(8)), [0, 1, 2, *range(8, 12)]
        first, second = (
            model(input_ids=tokens[None, slots].to(model.device), use_cache=False).logits[0].float()
            for slots in self._sequences
        )
        if not (first.isfinite().all() and second.isfinite().all()):
            raise StartupError(
                f"The model's own forward pass gives NaN or infinite logits in {model.dtype}. "
                "Check the checkpoint, or try --dtype float32."
            )
        self._expected = torch.cat([first[:7], second[3:5], first[7:], second[5:]])
        self._tolerance = 1e-3 if model.dtype == torch.float32 else 0.15

    def passes(self, runner: Runner) -> bool:
        runner.allocate(len(self._tokens))
        steps = [
            [self._span(0, 0, 7), self._span(1, 3, 5)],
            [self._span(0, 7, 8), self._span(1, 5, 7)],
        ]
        contexts = [Context([self._tokens[slot] for slot in slots]) for slots in self._sequences]
        logits = torch.cat([runner.forward(step, contexts) for step in steps])
        error = logits.float() - self._expected
        return bool(error.norm() <= self._tolerance * self._expected.norm())

    def _span(self, sequence: int, start: int, stop: int) -> Span:
        slots = self._sequences[sequence][:stop]
        token_ids = [self._tokens[slot] for slot in slots[start:]]
        return Span(token_ids, start, array("i", slots), slots[start:], stop - start)
