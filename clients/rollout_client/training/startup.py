"""What is settled before the first sync: how the weights travel, and what a server loads."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from rollout_client import ServerInfo
from rollout_client.training.checkpoint import name_describes, saved_for_server
from rollout_client.training.ranks import Ranks
from rollout_client.training.weights import PolicyWeights, trained_apart
from rollout_client.weights.adapters import peft_configs, why_not_adapter
from rollout_client.weights.quantized import is_4bit

logger = logging.getLogger(__name__)


def prepare_model(model: Any) -> None:
    if any(config.is_prompt_learning for config in peft_configs(model).values()):
        raise ValueError(
            "Prompt learning adds virtual tokens, which are no weights, so the server would "
            "sample without them. Use a method that can be merged, such as LoRA."
        )
    for layer in filter(is_4bit, model.modules()):
        # Or a pass in eval mode would repack it for good, for a kernel that has no backward.
        layer.support_avx512bf16_for_cpu = False


def policy_weights(model: Callable[[], Any], merge_lora: bool, ranks: Ranks) -> PolicyWeights:
    as_adapter = bool(peft_configs(model())) and not merge_lora
    if as_adapter and (obstacle := why_not_adapter(model())):
        as_adapter = False
        if ranks.is_main:
            logger.warning(
                "Every sync sends merged weights, not the adapter, because %s.", obstacle
            )
    return PolicyWeights(
        model=model, travels_as_adapter=as_adapter, trained_apart=trained_apart(model())
    )


def loadable(
    name: str, weights: PolicyWeights, processor: Any, folder: Path, ranks: Ranks
) -> AbstractContextManager[str]:
    """The model's `name` if it has one that will do, and else a temporary checkpoint."""
    if name and name_describes(name, weights):
        return nullcontext(name)
    return saved_for_server(weights, processor, folder, ranks)


def warn_of_another_dtype(info: ServerInfo, dtype: str) -> None:
    if info.dtype != dtype:
        logger.warning(
            "The server computes in %s and the trainer in %s, which adds noise to the "
            "importance ratios. Start the server with --dtype %s.",
            *(info.dtype, dtype, dtype),
        )
