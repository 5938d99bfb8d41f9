"""What checkpoints hold under other names or in other forms, by transformers' own tables.

Saving a model of empty tensors shows what a checkpoint holds. Each entry counts only if loading it
leads back to the model, and it is then converted by the operations that loading would run.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Conversion:
    """Makes some served tensors, its `targets`, from some of a checkpoint's, its `parts`."""

    parts: Mapping[str, tuple[int, ...]]
    """The shapes, by name."""
    targets: tuple[str, ...]
    _loader: "_Loader | None"
    saver: Any
    """The model itself, if it saves in this form."""

    @property
    def only_renames(self) -> bool:
        return self._loader is None

    def join(self, parts: Tensors) -> Tensors:
        assert self._loader is not None
        return self._loader.load(parts)

    def split(self, targets: Tensors) -> Tensors:
        if self.only_renames:
            return dict(zip(self.parts, targets.values(), strict=True))
        return _save(self.saver, targets)


@dataclass(frozen=True)
class _Loader:
    model: PreTrainedModel
    converter: WeightConverter
    key: str
    patterns: Mapping[str, str]
    """By part, the converter's pattern that it matches."""

    def load(self, parts: Tensors) -> Tensors:
        converter = copy.deepcopy(self.converter)  # It keeps the tensors that it is given.
        for name in sorted(parts, key=dot_natural_key):
            tensor: Any = parts[name]
            converter.add_tensor(self.key, name, self.patterns[name], tensor)
        made = converter.convert(self.key, model=self.model, config=self.model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}


def find_conversions(model: torch.nn.Module) -> list[Conversion]:
    if not isinstance(model, PreTrainedModel):
        return []
    empty = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in model.state_dict().items()
    }
    found: dict[object, Conversion] = {}
    for saver in _savers(model):
        for conversion in _conversions(model, saver, empty):
            found.setdefault(frozenset(conversion.parts.items()), conversion)
    return list(found.values())


def _savers(model: PreTrainedModel) -> Iterator[Any]:
    """The model as it saves: in the form that it was loaded from, and in its family's own."""
    yield model
    tables = get_model_conversion_mapping(model, add_legacy=False)
    for operation in (op for table in tables for op in getattr(table, "operations", ())):
        # Such a transposition is made on loading, where it is needed, and never on saving.
        if getattr(operation, "check_dims", False):
            operation.check_dims = False
    saver: Any = copy.copy(model)
    saver._weight_conversions = tables
    if tables:
        yield saver


def _conversions(model: PreTrainedModel, saver: Any, empty: Tensors) -> Iterator[Conversion]:
    tables = get_model_conversion_mapping(model)
    renamings = [table for table in tables if isinstance(table, WeightRenaming)]
    converters = [table for table in tables if isinstance(table, WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
    state = dict(empty)
    try:
        saved = _save(saver, empty)
    except Exception:  # A table may not be reversible. No checkpoint is saved in its form, then.
        return
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name, tensor in saved.items():
        key, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if key in empty and pattern is not None:
            groups[key][name] = pattern
        elif key in empty and key != name and tensor.shape == empty[key].shape:
            yield Conversion({name: tuple(tensor.shape)}, (key,), None, saver)
    for key, patterns in groups.items():
        loader = _Loader(model, by_pattern[next(iter(patterns.values()))], key, patterns)
        made = loader.load({name: saved[name] for name in patterns})
        if all(name in empty and t.shape == empty[name].shape for name, t in made.items()):
            shapes = {name: tuple(saved[name].shape) for name in patterns}
            yield Conversion(shapes, tuple(made), loader, saver)


def _save(saver: Any, tensors: Tensors) -> Tensors:
    saved: Tensors = revert_weight_conversion(saver, dict(tensors))
    return saved
