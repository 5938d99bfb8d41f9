"""The tensors of a model, and the names that checkpoints give them."""

import torch

# transformers drops these from any checkpoint that it loads: the model computes them itself.
_ALWAYS_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def tied_groups(model: torch.nn.Module) -> list[dict[str, torch.Tensor]]:
    """Parameters and persistent buffers. Those that are one tensor in memory form one group."""
    groups: dict[object, dict[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
        groups.setdefault(place if tensor.numel() else name, {})[name] = tensor
    return list(groups.values())


def checkpoint_names(model: torch.nn.Module) -> dict[str, str]:
    """The state dict's names that a checkpoint may spell otherwise, with that spelling."""
    # A checkpoint saved from the model without its head, like GPT-2's, lacks the prefix.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    taken = model.state_dict().keys()
    return {name: short for name in taken if (short := name.removeprefix(prefix)) not in taken}


def obsolete_patterns(model: torch.nn.Module) -> tuple[str, ...]:
    declared = {
        pattern
        for module in model.modules()
        for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    }
    return (*_ALWAYS_OBSOLETE, *sorted(declared))
