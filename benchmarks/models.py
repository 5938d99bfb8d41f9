"""The models that are measured, and stand-ins for them where nothing can be downloaded."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rollout_grpc.model.lora import Lora, LoraFactors

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_LINEAR_ATTENTION = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
# Real widths at a fraction of the depth. These have random weights only.
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    "qwen3": ("qwen3", (1024, 3072, 8, 16, 8, 128), {}),
    "hybrid": ("qwen3_5_text", (1024, 3584, 8, 8, 2, 256), _LINEAR_ATTENTION),
    "moe": ("qwen3_moe", (768, 3072, 8, 12, 4, 64), _EXPERTS),
    "gemma": ("gemma3_text", (640, 2048, 18, 4, 1, 256), {"sliding_window": 512}),
}
_ALL: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    **SHAPES,
    SMALL: ("llama", (576, 1536, 30, 9, 3, 64), {}),
    LARGE: ("llama", (960, 2560, 32, 15, 5, 64), {}),
}
_LEARNING_RATE = 1e-6
_RANK = 16


def with_random_weights(name: str, folder: Path, *, frozen: bool = False) -> str:
    """Saves a checkpoint of that shape under `folder`, and returns its path."""
    family, sizes, others = _ALL[name]
    config = AutoConfig.for_model(
        family,
        vocab_size=49_152,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        **dict(zip(_SIZES, sizes, strict=True)) | others,
    )
    torch.manual_seed(0)
    return _saved(AutoModelForCausalLM.from_config(config), folder / name, frozen)


def prepared(name: str, folder: Path, *, random_weights: bool, frozen: bool) -> str:
    """The path of a float32 checkpoint, whose values are bfloat16 ones only if it is `frozen`."""
    if random_weights or name in SHAPES:
        path = with_random_weights(name, folder, frozen=frozen)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        path = _saved(model, folder / name, frozen)
    if not random_weights:
        AutoTokenizer.from_pretrained(SMALL).save_pretrained(path)
    return path


def random_adapter(model: str, seed: int) -> Lora:
    """For all the linear layers but the head."""
    with torch.device("meta"):
        modules = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, module in modules.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not modules.get_output_embeddings():
            shapes = (_RANK, module.in_features), (module.out_features, _RANK)
            a, b = (0.01 * torch.randn(shape, generator=generator) for shape in shapes)
            factors[name] = LoraFactors(a, b, 2.0)
    return Lora(factors)


def take_a_step(model: Any) -> None:
    """Adam's first step moves each weight by the learning rate, one way or the other."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        signs = torch.randint(2, weight.shape, generator=generator) * 2 - 1
        weight.data.add_(signs, alpha=_LEARNING_RATE)


def _saved(model: Any, folder: Path, frozen: bool) -> str:
    for weight in model.parameters():
        weight.data.copy_(weight.data.bfloat16())
    if not frozen:
        take_a_step(model)
    model.save_pretrained(folder)
    return str(folder)
