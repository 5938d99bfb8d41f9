"""What a trainer's own server loads when no name describes the model."""

import copy
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from rollout_client.training.ranks import Ranks
from rollout_client.training.weights import PolicyWeights, bare_model
from rollout_client.weights.quantized import is_quantized
from rollout_grpc.core.catalog import unwrap


def name_describes(name: str, weights: PolicyWeights) -> bool:
    """Whether a server that loads the name that the model came from can take its weights."""
    bare = bare_model(weights.model())
    if getattr(bare, "_hf_peft_config_loaded", False):  # The name is an adapter's.
        return False
    if weights.trained_apart and any(_ties(config) for config in _configs(bare.config)):
        return False
    if getattr(bare.config, "quantization_config", None):
        return not PreTrainedConfig.get_config_dict(name)[0].get("quantization_config")
    return True


@contextmanager
def saved_for_server(
    weights: PolicyWeights, processing_class: Any, output: Path, ranks: Ranks
) -> Iterator[str]:
    """Every rank enters it. The folder lasts as long as the run, for a server that restarts."""
    folder = output / "_server_checkpoint"  # The underscore keeps it out of `push_to_hub`.
    model, tensors = _servable(weights), weights.base()

    def save() -> None:
        try:
            state = {
                unwrap(name): tensor.cpu()
                for name, tensor in tensors
                if name not in tensors.tied_to or weights.trained_apart
            }
        finally:
            deque(tensors, maxlen=0)
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder, state_dict=state)
        processing_class.save_pretrained(folder)

    try:
        if not ranks.is_main:
            deque(tensors, maxlen=0)
        ranks.on_main(save)
        yield str(folder)
    finally:
        if ranks.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def _servable(weights: PolicyWeights) -> Any:
    """An empty model of the same architecture, unquantised, and untied where it has to be."""
    bare = bare_model(weights.model())
    config = copy.deepcopy(bare.config)
    if (quantization := vars(config).pop("quantization_config", None)) and not any(
        map(is_quantized, bare.modules())
    ):
        raise ValueError(
            f"The model is quantised with {type(quantization).__name__}, and only the layers of "
            "bitsandbytes can be sent to a server. Train the unquantised model, or use QLoRA."
        )
    if weights.trained_apart:
        for part in filter(_ties, _configs(config)):
            part.tie_word_embeddings = False
    # FSDP2 gives the model a class of its own, which derives from the real one.
    kind: Any = next(k for k in type(bare).__mro__ if not k.__module__.startswith("torch."))
    with torch.device("meta"):
        model = kind._from_config(config, attn_implementation="eager", dtype=bare.dtype)
    model.generation_config = bare.generation_config
    return model


def _configs(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config()


def _ties(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))
