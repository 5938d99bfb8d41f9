"""Finds what would make a flat batch wrong, even if it shows only in long sequences.

A comparison of logits on a few tokens sees no window, chunk or threshold. So these probes look at
what the model asks of its mask, its cache and its attention function.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from rollout_grpc.model.conventions import (
    cache_parameter,
    parameters_of,
    rotary_threshold,
    use_attention,
)

_IMPLEMENTATION = "rollout_probe"
_FAR = 1 << 17
_TOKENS = 3
PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_HONOURED = {"scaling", "sliding_window", "softcap", "s_aux"}
_HARMLESS = {"dropout", "position_ids", "cache_position", "use_cache", "return_dict"}


class _ObstacleError(Exception):
    pass


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask. A model that computes with its mask fails on it."""

    rule: Callable[..., torch.Tensor]
    local_size: int | None

    def is_window(self, window: int | None) -> bool:
        if self.local_size != (window or None):
            return False
        length = 2 * (window or _FAR // 2) + 2
        queries = torch.tensor([0, 1, length // 2, length - 1])[:, None]
        keys, zero = torch.arange(length), torch.tensor(0)
        wanted = (keys <= queries) & (queries - keys < (window or length))
        return bool((self.rule(zero, zero, queries, keys) == wanted).all())


def flat_obstacle(model: PreTrainedModel, context: int, *, hybrid: bool) -> str | None:
    """Why the flat runner could be wrong within `context` tokens, if there is a reason.

    `hybrid` says that the runner can hold all of the model's recurrent state.
    """
    threshold = rotary_threshold(model.config)
    if threshold is not None and threshold < context:
        return (
            f"its rotary frequencies change beyond {threshold} tokens, "
            "which --max-model-len can rule out"
        )
    if not hybrid and (getattr(model, "_is_stateful", False) or not _caches_keys_and_values(model)):
        return "it has convolutional, recurrent or compressed state besides keys and values"
    if "position_ids" not in parameters_of(model):
        return "it takes no positions"
    own = model.config.get_text_config(decoder=True)._attn_implementation
    use_attention(model, _IMPLEMENTATION)
    try:
        near, far = _first_states(model, [1, 2]), _first_states(model, [1, context - 1])
        told, untold = _first_states(model, [0, 1]), _first_states(model, None)
    except _ObstacleError as obstacle:
        return str(obstacle)
    except Exception:  # The model's code met a stand-in, and may raise anything.
        return "its layers use the mask or the attention function in a way of their own"
    finally:
        use_attention(model, own)
    if not near:
        return "it does not use transformers' attention interface"
    if not all(map(torch.equal, near, far)):
        return "one sequence's length changes the positions of its whole batch"
    if not all(map(torch.equal, told, untold)):
        return "it does not count positions from 0"
    if reads_cache_length(model, context):
        return "it takes positions from the length of its cache"
    return None


def reads_cache_length(model: PreTrainedModel, context: int) -> bool:
    """Whether the model counts positions by itself, though it is given them."""
    if cache_parameter(model) is None:
        return True
    try:
        lying = {"get_seq_length": max(_FAR, context), "get_query_offset": 0}
        if not torch.equal(_logits_on(model, {}), _logits_on(model, lying)):
            return True
    except Exception:  # It believed the length, or wants a cache of its own class.
        return True
    try:
        # As if the earlier tokens had left a window. The mask needs all three answers to agree.
        near, far = (
            _logits_on(model, {"get_query_offset": at, "get_mask_sizes": (_TOKENS, at)}, at)
            for at in (1, max(1, context - _TOKENS))
        )
    except Exception:  # It counts the mask's columns, as ALiBi does, and so ignores padding.
        return False
    return not torch.equal(near, far)


def _logits_on(
    model: PreTrainedModel, answers: Mapping[str, object], past: int = 0
) -> torch.Tensor:
    """For a few tokens on an empty cache, whose methods give these answers."""
    cache = DynamicCache(config=model.config)
    for method, answer in answers.items():
        setattr(cache, method, lambda *_, answer=answer, **__: answer)
    tokens = torch.arange(_TOKENS, device=model.device)[None]
    given = {"position_ids": tokens, "attention_mask": tokens.new_ones((1, past + _TOKENS))}
    inputs: dict[str, Any] = {k: v for k, v in given.items() if k in parameters_of(model)}
    inputs[str(cache_parameter(model))] = cache
    logits: torch.Tensor = model(input_ids=tokens, use_cache=True, **inputs).logits
    return logits


def _caches_keys_and_values(model: PreTrainedModel) -> bool:
    try:
        layers = DynamicCache(config=model.config).layers
    except (AttributeError, KeyError, TypeError, ValueError):  # A layer type of its own.
        return False
    return all(type(layer).__name__ in PLAIN_LAYERS for layer in layers)


def _first_states(model: PreTrainedModel, positions: list[int] | None) -> list[torch.Tensor]:
    """Every layer's query and key for the first of two tokens."""
    states: list[torch.Tensor] = []
    tokens = torch.arange(2, device=model.device)[None]
    model(
        input_ids=tokens,
        position_ids=torch.tensor([positions], device=model.device) if positions else None,
        attention_mask=torch.ones_like(tokens),
        use_cache=False,
        probe=(states, set()),
    )
    return states


def _probe_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    probe: tuple[list[torch.Tensor], set[tuple[_Mask, int | None]]],
    **options: Any,
) -> tuple[torch.Tensor, None]:
    states, checked = probe
    window = options.get("sliding_window")
    if not isinstance(attention_mask, _Mask):
        raise _ObstacleError("it builds its attention mask itself")
    if (attention_mask, window) not in checked and not attention_mask.is_window(window):
        raise _ObstacleError("its mask holds a pattern that its attention function is not told")
    checked.add((attention_mask, window))
    for name, option in options.items():
        unused = option is None or option is False or (name == "is_causal" and option is True)
        if not (unused or name in _HONOURED | _HARMLESS):
            raise _ObstacleError(f"its attention takes {name!r}")
    if {(len(part), part.shape[2]) for part in (query, key, value)} != {(1, 2)}:
        raise _ObstacleError("its attention does not see one row for each token")
    if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        raise _ObstacleError("its keys and values have different heads")
    states += [query[:, :, 0], key[:, :, 0]]
    return value.new_zeros((1, 2, query.shape[1], value.shape[3])), None


def _probe_mask(
    mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any
) -> _Mask:
    return _Mask(mask_function, local_size)


AttentionInterface.register(_IMPLEMENTATION, _probe_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _probe_mask)
