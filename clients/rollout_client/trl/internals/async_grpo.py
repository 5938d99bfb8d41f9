"""AsyncGRPO's trainer."""

from collections.abc import Callable
from typing import Any

import torch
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
require(grpo, {}, {"AsyncGRPOTrainer.get_train_dataloader": "DataCollatorForRollout"})


class AsyncGrpoBase(AsyncTrainerBase, grpo.AsyncGRPOTrainer):
    def _construct(self, worker: Callable[..., object], **arguments: Any) -> None:
        names = self._replacements("AsyncVLLMClient") | {"AsyncRolloutWorker": worker}
        rebound(grpo.AsyncGRPOTrainer.__init__, **names)(self, **arguments)

    def _build_dataloader(self) -> Any:
        build: Callable[..., Any] = grpo.AsyncGRPOTrainer.get_train_dataloader
        if self.args.transport == "grpc":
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
