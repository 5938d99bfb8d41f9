"""Gives a model its images, and keeps what its vision tower made of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any

import torch
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import dtype_of
from rollout_grpc.model.lora import Lora
from rollout_grpc.multimodal.lru import LRUCache
from rollout_grpc.multimodal.placeholders import ImageSet, PlacedImages
from rollout_grpc.multimodal.processing import ImageReader

_KEPT_BYTES = 1 << 29


class _InterceptedError(Exception):
    """Ends a forward pass where it reaches the language model."""


class Vision:
    """It belongs to the engine's thread."""

    def __init__(self, model: PreTrainedModel, reader: ImageReader) -> None:
        self.reader = reader
        self._model, self._decoder, self._dtype = model, model.get_decoder(), dtype_of(model)
        owners = [m for m in (model.base_model, model) if hasattr(m, "get_image_features")]
        if not owners:
            raise ValueError("it has no separate image encoder")
        self._owner: Any = owners[0]
        self._features: LRUCache[Any] = LRUCache(_KEPT_BYTES)

    def forget(self) -> None:
        self._features.clear()

    @contextmanager
    def encoding_once(self, images: ImageSet, lora: Lora | None) -> Iterator[None]:
        """Within the block, the model encodes these images only if it has not done so before."""
        encode = self._owner.get_image_features

        def remembered(*args: Any, **kwargs: Any) -> Any:
            return self._features.get((images.key, lora), lambda: encode(*args, **kwargs))

        self._owner.get_image_features = remembered
        try:
            yield
        finally:
            del self._owner.get_image_features

    def inputs(self, placed: PlacedImages, length: int) -> dict[str, Any]:
        """What the processor would give beside the first `length` tokens, which hold the images."""
        inputs = dict(self.reader.pixels(placed.images))
        for name in placed.images.expansions[0].marks:
            inputs[name] = torch.zeros((1, length), dtype=torch.long)
            for start, expansion in placed:
                marks = torch.tensor(expansion.marks[name])
                inputs[name][0, start : start + len(marks)] = marks
        return {name: self.moved(value) for name, value in inputs.items()}

    def moved(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype = self._dtype if value.is_floating_point() else None
        return value.to(self._model.device, dtype)

    def decoder_inputs(self, images: ImageSet, lora: Lora | None) -> dict[str, Any]:
        """What the language model would be given for the images' tokens, laid end to end."""
        expansions = [expansion.token_ids for expansion in images.expansions]
        *starts, length = accumulate(map(len, expansions), initial=0)
        tokens = torch.tensor([[*chain(*expansions)]], device=self._model.device)
        inputs = self.inputs(PlacedImages(images, tuple(starts)), length)
        given: dict[str, Any] = {}

        def intercept(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            given.update(kwargs)
            raise _InterceptedError

        hook = self._decoder.register_forward_pre_hook(intercept, with_kwargs=True)
        try:
            with hook, self.encoding_once(images, lora):
                self._model(input_ids=tokens, use_cache=False, **inputs)
        except _InterceptedError:
            return given
        raise ValueError("its forward pass does not call its language model")

    def embeddings(self, images: ImageSet, lora: Lora | None) -> tuple[torch.Tensor, ...]:
        """For each image, one row for each token of its expansion."""
        rows: torch.Tensor = self.decoder_inputs(images, lora)["inputs_embeds"][0]
        return torch.split(rows, [len(expansion.token_ids) for expansion in images.expansions])

    @contextmanager
    def embedded(self, parts: Sequence[tuple[int, torch.Tensor]]) -> Iterator[None]:
        """Within the block, each part replaces the language model's input from its row on."""

        def replace(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            for row, part in parts:
                kwargs["inputs_embeds"][0, row : row + len(part)] = part

        with self._decoder.register_forward_pre_hook(replace, with_kwargs=True):
            yield
