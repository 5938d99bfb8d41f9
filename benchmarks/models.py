"""The models that are measured, and stand-ins for them where nothing can be downloaded."""

from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_SHAPES = {SMALL: (576, 1536, 30, 9, 3), LARGE: (960, 2560, 32, 15, 5)}


def with_random_weights(model: str, folder: Path) -> str:
    """Saves a checkpoint of that model's shape under `folder`, and returns its path."""
    config = LlamaConfig(vocab_size=49_152, max_position_embeddings=8192, tie_word_embeddings=True)
    sizes = dict(zip(_SIZES.split(), _SHAPES[model], strict=True))
    config.update(sizes | {"head_dim": 64})
    LlamaForCausalLM(config).save_pretrained(folder / model)
    return str(folder / model)
