"""AsyncGRPO's trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.utils.import_utils import is_triton_available
from trl.trainer import async_grpo_trainer as grpo

from rollout_client.trl.internals import rebound, require
from rollout_client.trl.internals.async_trainers import AsyncTrainerBase, require_trainer
from rollout_client.trl.internals.rows import (
    BATCH_VERSIONS,
    VersionCollator,
    pack_tree,
    tree_inputs,
)

require_trainer(grpo, "AsyncGRPOTrainer", "AsyncVLLMClient")
require(
    grpo,
    {},
    {
        "AsyncGRPOTrainer.get_train_dataloader": "DataCollatorForRollout",
        "AsyncGRPOTrainer.__init__": "patch_tree_ops",
    },
)


def _patch_tree_ops(device: torch.device, model: Any, layer_type: str) -> bool:
    if device.type == "cpu" or not is_triton_available():
        lacking = "Triton is not installed" if device.type == "cuda" else f"this is {device.type!r}"
        raise ValueError(
            f"{type(model).__name__} has {layer_type!r} layers, which AsyncGRPOTrainer can train "
            f"only with TRL's Triton kernels on a GPU, and {lacking}. GRPOTrainer trains this "
            "model on any device."
        )
    return grpo.patch_tree_ops(model, layer_type)


class AsyncGrpoBase(AsyncTrainerBase, grpo.AsyncGRPOTrainer):
    def _construct(self, worker: Callable[..., object], **arguments: Any) -> None:
        names = self._replacements("AsyncVLLMClient") | {"AsyncRolloutWorker": worker}
        names["patch_tree_ops"] = partial(_patch_tree_ops, arguments["args"].device)
        rebound(grpo.AsyncGRPOTrainer.__init__, **names)(self, **arguments)

    @property
    def _has_versions(self) -> bool:
        """Whether the worker reports the versions of each sample's tokens."""
        return bool(self.args.transport == "grpc")

    def _build_dataloader(self) -> Any:
        build: Callable[..., Any] = grpo.AsyncGRPOTrainer.get_train_dataloader
        if self._has_versions:
            build = rebound(build, DataCollatorForRollout=VersionCollator)
        return build(self)

    def _logprobs(self, sequences: list[list[int]]) -> torch.Tensor:
        packed, predicting = pack_tree(sequences)
        device = self.accelerator.device
        outputs = self.model(
            **tree_inputs(packed, device),
            shift_labels=packed["shift_labels"].to(device),
            fused_lm_head=True,
        )
        logprobs: torch.Tensor = outputs.log_probs.flatten()
        return logprobs[predicting]

    @staticmethod
    def _batch_versions(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """The oldest, mean and newest version of the trained tokens: one column per sample."""
        return inputs[BATCH_VERSIONS][0].T
