"""A model's tensors under the names that a server knows."""

from typing import Any

import torch
from trl.trainer import async_grpo_trainer as grpo

from rollout_client.trl.internals import require

require(grpo, {"": "_iter_vllm_named_params"})


def plain_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers, without any adapter. Shards are left as they are."""
    return dict(grpo._iter_vllm_named_params(model))
