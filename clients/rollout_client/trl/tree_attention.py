"""Attention over a prefix tree of samples, in torch's public operators, for any device.

TRL lays the tree out depth first, so a token's descendants directly follow it: query `i` sees key
`j` exactly when `j <= i < subtree_end[j]`. A block of queries therefore needs only its own keys and
those of its first token's ancestors, and no mask is ever as large as the row squared.
"""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface

_NAME = "tree_portable"
_BLOCK = 512


def use_tree_attention(model: PreTrainedModel) -> None:
    AttentionInterface.register(_NAME, tree_attention)
    AttentionMaskInterface.register(_NAME, lambda **_: None)
    model.set_attn_implementation(_NAME)


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    tree_kv_index: torch.Tensor,
    tree_cu_seqlens_q: torch.Tensor,
    tree_cu_seqlens_k: torch.Tensor,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    indices: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, tokens, dim]` and returns `[1, tokens, heads, dim]`."""
    if indices is not None:
        raise NotImplementedError(
            f"{type(module).__name__} attends to selected keys, which only TRL's GPU kernels do."
        )
    tokens = query.shape[2]
    depth, subtree_end = _tree_shape(tokens, tree_kv_index, tree_cu_seqlens_q, tree_cu_seqlens_k)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    row = torch.arange(tokens, device=query.device)
    blocks = []
    for start in range(0, tokens, _BLOCK):
        stop = start + _BLOCK
        queries = row[start:stop, None]
        keys = row[:stop][subtree_end[:stop] > start]
        visible = (keys <= queries) & (queries < subtree_end[keys])
        if sliding_window:
            visible &= depth[queries] - depth[keys] < sliding_window
        block = query[:, :, start:stop], key[:, :, keys], value[:, :, keys]
        blocks.append(_attend(*block, visible, scale, softcap).transpose(1, 2))
    return torch.cat(blocks, dim=1), None


def _tree_shape(
    tokens: int, paths: torch.Tensor, segment_bounds: torch.Tensor, path_bounds: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's depth and the end of its subtree, from each segment's path from the root."""
    segment_bounds, path_bounds = segment_bounds.long(), path_bounds.long()
    segment = torch.repeat_interleave(path_bounds.diff(), output_size=len(paths))
    along_path = torch.arange(len(paths), device=paths.device) - path_bounds[segment]
    zeros = paths.new_zeros(tokens)
    return (
        zeros.scatter(0, paths, along_path),
        zeros.scatter_reduce(0, paths, segment_bounds[segment + 1], "amax"),
    )


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor,
    scale: float,
    softcap: float | None,
) -> torch.Tensor:
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if not softcap:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=scale)
    scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1, dtype=torch.float32)
    return weights.to(value.dtype) @ value
