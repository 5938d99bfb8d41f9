"""Gives a model its images, and keeps what its vision tower made of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import dtype_of
from rollout_grpc.model.lora import Lora
from rollout_grpc.multimodal.lru import LRUCache
from rollout_grpc.multimodal.placeholders import ImageSet, PlacedImages
from rollout_grpc.multimodal.processing import ImageReader

_KEPT_BYTES, _KEPT_POSITION_BYTES = 1 << 29, 1 << 24
_TEXT_TOKEN = 0


class _InterceptedError(Exception):
    """Ends a forward pass where it reaches the language model."""


class ImagePositions(NamedTuple):
    """The position ids of a sequence whose images count them by rows and columns."""

    known: torch.Tensor
    """`[dimensions, tokens]`, up to the token after the last image. From there they rise by one."""

    def between(self, start: int, stop: int) -> NDArray[np.int64]:
        wanted = np.arange(start, stop)
        last = wanted.clip(max=self.known.shape[1] - 1)
        ids: NDArray[np.int64] = self.known.numpy()[:, last] + (wanted - last)
        return ids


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
        self._positions: LRUCache[ImagePositions] = LRUCache(_KEPT_POSITION_BYTES)
        self.moves_positions = reader.needs_gaps = hasattr(model.base_model, "rope_deltas")
        """An image takes fewer positions than tokens, and has them in several dimensions."""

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

    def decoder_inputs(
        self, token_ids: Sequence[int], placed: PlacedImages, lora: Lora | None
    ) -> dict[str, Any]:
        """What the language model would be given, up to a token of text after the last image."""
        tokens = torch.tensor([[*token_ids[: placed.end], _TEXT_TOKEN]], device=self._model.device)
        inputs = self.inputs(placed, placed.end + 1)
        given: dict[str, Any] = {}

        def intercept(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            given.update(kwargs)
            raise _InterceptedError

        hook = self._decoder.register_forward_pre_hook(intercept, with_kwargs=True)
        try:
            with hook, self.encoding_once(placed.images, lora):
                self._model(input_ids=tokens, use_cache=False, **inputs)
        except _InterceptedError:
            return given
        raise ValueError("its forward pass does not call its language model")

    def embeddings(self, images: ImageSet, lora: Lora | None) -> tuple[torch.Tensor, ...]:
        """For each image, one row for each token of its expansion."""
        runs = [(*expansion.token_ids, _TEXT_TOKEN) for expansion in images.expansions]
        placed = PlacedImages(images, tuple(accumulate(map(len, runs[:-1]), initial=0)))
        rows = self.decoder_inputs([*chain(*runs)], placed, lora)["inputs_embeds"][0]
        return tuple(rows[start : start + len(each.token_ids)] for start, each in placed)

    def positions(
        self, token_ids: Sequence[int], placed: PlacedImages, lora: Lora | None
    ) -> ImagePositions:
        """As the model counts them. The adapter only lets it find the images already encoded."""

        def count() -> ImagePositions:
            ids = self.decoder_inputs(token_ids, placed, lora)["position_ids"]
            return ImagePositions(ids[:, 0].long().cpu())

        return self._positions.get((placed.images.key, placed.starts), count)

    @contextmanager
    def embedded(self, parts: Sequence[tuple[int, torch.Tensor]]) -> Iterator[None]:
        """Within the block, each part replaces the language model's input from its row on."""

        def replace(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
            for row, part in parts:
                kwargs["inputs_embeds"][0, row : row + len(part)] = part

        with self._decoder.register_forward_pre_hook(replace, with_kwargs=True):
            yield
