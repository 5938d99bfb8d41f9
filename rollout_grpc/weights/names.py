"""The tensors of a model, and the other names that trainers and checkpoints give them."""

from collections.abc import Collection
from typing import Any

import torch

# transformers drops these from any checkpoint that it loads: the model computes them itself.
_ALWAYS_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def tied_groups(model: torch.nn.Module) -> list[dict[str, torch.Tensor]]:
    """Parameters and persistent buffers. Those that are one tensor in memory form one group."""
    groups: dict[object, dict[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        place: object = id(tensor)  # A sharded or an empty tensor has no address of its own.
        if type(tensor.data) is torch.Tensor and tensor.numel():
            place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
        groups.setdefault(place, {})[name] = tensor
    return list(groups.values())


class Aliases:
    """What a tensor is called by someone who holds only a part of the model."""

    def __init__(self, model: Any) -> None:
        # A checkpoint saved from the model without its head, like GPT-2's, lacks the prefix.
        self._prefixes = [(f"{getattr(model, 'base_model_prefix', '')}.", "")]
        self._language_model: tuple[str, ...] = ("",)
        config = getattr(model, "config", None)
        if config is None or config.get_text_config() is config:
            return
        paths = {module: name for name, module in model.named_modules()}
        if decoder := paths.get(model.get_decoder()):
            head = paths.get(model.get_output_embeddings(), decoder)
            self._language_model = (f"{decoder}.", f"{head}.")
            self._prefixes[:0] = [(f"{decoder}.", "model."), (f"{decoder}.", "")]

    def of(self, names: Collection[str]) -> dict[str, list[str]]:
        """No alias is one of `names`, and none stands for two of them."""
        taken = set(names)
        aliases: dict[str, list[str]] = {name: [] for name in names}
        for old, new in self._prefixes:
            for name in names:
                if name.startswith(old) and (other := new + name.removeprefix(old)) not in taken:
                    taken.add(other)
                    aliases[name].append(other)
        return aliases

    def in_language_model(self, name: str) -> bool:
        return name.startswith(self._language_model)


def obsolete_patterns(model: torch.nn.Module) -> tuple[str, ...]:
    declared = {
        pattern
        for module in model.modules()
        for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    }
    return (*_ALWAYS_OBSOLETE, *sorted(declared))
