"""AsyncGRPO's packed rows, and the policy versions on their way from a turn into a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from trl.trainer import async_grpo_trainer as grpo

from rollout_client.trl.internals import require

require(
    grpo,
    {
        "": "_chain_to_sequences unpad_tree",
        "TreeRow": "add pack",
        "DataCollatorForRollout": "torch_call",
    },
)


def pack_tree(sequences: Sequence[Sequence[int]]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Packs sequences as the trainer does.

    Returns the row, and the positions in the row that predict each sequence's tokens
    from the second on, laid end to end.
    """
    row = grpo.TreeRow()
    for tokens in sequences:
        zeros = np.zeros(len(tokens), dtype=np.int64)
        row.add(
            {
                "input_ids": np.asarray(tokens, dtype=np.int64),
                "completion_mask": zeros + 1,
                "old_log_probs": zeros,
                "sampling_mask_counts": zeros,
                "sampler_ids": np.zeros((len(tokens), 0)),
                "sampler_log_probs": np.zeros((len(tokens), 0)),
                "advantage": 0.0,
                "group_id": 0,
            }
        )
    packed = {name: tensor[None] for name, tensor in row.pack().items()}
    return packed, packed["token_index"][0]


def tree_inputs(packed: dict[str, torch.Tensor], device: torch.device) -> dict[str, Any]:
    """A packed row as the arguments of a forward pass."""
    packed = {name: tensor.to(device) for name, tensor in packed.items()}
    return {name: packed[name] for name in ("input_ids", "position_ids")} | grpo.unpad_tree(packed)


@dataclass(frozen=True)
class VersionedTurn(grpo.TurnRecord):
    policy_versions: tuple[int, ...] = ()
    newest_version: int = 0
    """If those are only lower bounds, the upper one."""


VERSION_KEYS = ("policy_version_oldest", "policy_version_mean", "policy_version_newest")
BATCH_VERSIONS = "global_policy_versions"


def chain_with_versions(rollout: grpo.Rollout) -> tuple[list[grpo.TrainingSequence], list[int]]:
    def versions(turn: grpo.TurnRecord) -> list[float]:
        known = turn.policy_versions if isinstance(turn, VersionedTurn) else ()
        return (
            list(known) if len(known) == len(turn.output_ids) else [math.nan] * len(turn.output_ids)
        )

    # TRL decides which turns and tokens make up each row. Passing the versions through in place of
    # the logprobs lays them out in just the same way.
    turns = [replace(turn, output_log_probs=versions(turn)) for turn in rollout.turns]
    layouts, _ = grpo._chain_to_sequences(replace(rollout, turns=turns))
    rows, drifts = grpo._chain_to_sequences(rollout)
    for row, layout in zip(rows, layouts, strict=True):
        trained = np.asarray(layout.completion_mask, dtype=bool)
        vars(row)["policy_versions"] = np.asarray(layout.old_log_probs)[trained]
        vars(row)["newest_version"] = max(getattr(turn, "newest_version", 0) for turn in turns)
    return rows, drifts


class VersionCollator(grpo.DataCollatorForRollout):
    """Moves the versions from each sample's metrics, which TRL would average, into the batch."""

    def torch_call(self, examples: list[Any]) -> dict[str, Any]:
        versions = []
        for sample in (sample for row in examples[0] for sample in row.samples):
            sample["metrics"] = metrics = dict(sample["metrics"])
            versions.append([metrics.pop(key) for key in VERSION_KEYS])
        batch = super().torch_call(examples)
        batch[BATCH_VERSIONS] = torch.tensor(versions).repeat(self.num_processes, 1, 1)
        return batch
