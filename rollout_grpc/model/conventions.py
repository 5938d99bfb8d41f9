"""The names under which transformers' families keep the same thing."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")


def parameters_of(model: PreTrainedModel) -> frozenset[str]:
    return frozenset(inspect.signature(model.forward).parameters)


def cache_parameter(model: PreTrainedModel) -> str | None:
    parameters = parameters_of(model)
    return next((name for name in CACHE_NAMES if name in parameters), None)


def dtype_of(model: PreTrainedModel) -> torch.dtype:
    """`model.dtype` is that of the first parameter, which some families keep in float32."""
    dtypes = (tensor.dtype for tensor in model.parameters() if tensor.is_floating_point())
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def stated_context(config: PreTrainedConfig) -> int | None:
    """`None` for a model with no limit of its own, such as a recurrent one."""
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def longest_context(config: PreTrainedConfig) -> int | None:
    """The stated context, or what rope scaling extends it to."""
    if (stated := stated_context(config)) is None:
        return None
    lengths = [stated]
    for rope in _rope_tables(config):
        if rope.get("rope_type") in ("linear", "yarn", "llama3", "longrope"):
            original = rope.get("original_max_position_embeddings") or stated
            lengths.append(int(original * (rope.get("factor") or 1)))
    return max(lengths)


def has_dynamic_rope(config: PreTrainedConfig) -> bool:
    return any("dynamic" in str(rope.get("rope_type")) for rope in _rope_tables(config))


def rotary_threshold(config: PreTrainedConfig) -> int | None:
    """A sequence longer than this has other rotary frequencies, from its first token on.

    Dynamic scaling has no such length here: it begins only beyond the stated context.
    """
    text = config.get_text_config(decoder=True)
    for rope in _rope_tables(config):
        if rope.get("rope_type") in ("longrope", "su") or "long_mscale" in rope:
            name = "original_max_position_embeddings"
            return int(rope.get(name) or getattr(text, name))
    return None


def use_attention(model: PreTrainedModel, implementation: str) -> None:
    """Sets the language model's attention, and leaves that of a vision tower as it is."""
    text = model.config.get_text_config(decoder=True)
    for config in (text, getattr(model.get_decoder(), "config", text)):
        # A string would be handed down to every sub-config.
        config._attn_implementation = {"": implementation}


def _rope_tables(config: PreTrainedConfig) -> Iterator[Mapping[str, Any]]:
    """There may be one for each type of layer."""
    parameters = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    yield parameters
    yield from (value for value in parameters.values() if isinstance(value, Mapping))


def size_of(value: object) -> int:
    """The bytes of all the tensors in it."""
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    return size_of(vars(value)) if holds_state(value) else 0


def holds_state(value: object) -> bool:
    kind = type(value).__name__
    return hasattr(value, "__dict__") and ("Cache" in kind or "Layer" in kind)
