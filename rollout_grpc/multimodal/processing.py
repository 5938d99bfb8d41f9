"""Runs a checkpoint's processor on images, once for all the requests that send the same ones."""

import hashlib
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.multimodal.lru import LRUCache
from rollout_grpc.multimodal.placeholders import Expansion, ImageSet, PlacedImages, expand

_KEPT_BYTES = 1 << 30
_FEW_IMAGES = 4


class _Processed(NamedTuple):
    expansions: tuple[Expansion, ...]
    pixels: dict[str, Any]


class ImageReader:
    """Any thread may use it. Waiting requests hold files, and not the far larger pixel values."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.placeholder_text = str(processor.image_token)
        (self.placeholder,) = self._encode(self.placeholder_text)
        self.needs_gaps = False
        """The model would take two images with no token between them for one."""
        self._added = set(processor.tokenizer.added_tokens_decoder)
        self._lock, self._processing = threading.Lock(), threading.Lock()
        self._recent: LRUCache[_Processed] = LRUCache(_KEPT_BYTES)

    def read(self, files: tuple[bytes, ...], context: float = math.inf, **options: Any) -> ImageSet:
        """`options` go to the processor. They are for the start-up check."""
        key = tuple(_digest(file, options) for file in files)
        return ImageSet(files, self._processed(key, files, options, context).expansions)

    def pixels(self, images: ImageSet) -> dict[str, Any]:
        """The model's inputs, except those with one entry for each token."""
        return self._processed(images.key, images.files, {}).pixels

    def expand(
        self, token_ids: Sequence[int], images: ImageSet, *, surround: bool = True
    ) -> tuple[tuple[int, ...], PlacedImages]:
        """The expanded tokens. Without `surround`, the text around each image is there already."""
        around = [
            [self._encode(text) if surround and text else [] for text in (e.before, e.after)]
            for e in images.expansions
        ]
        expanded, placed = expand(token_ids, images, self.placeholder, around)
        for index, start in enumerate(placed.starts if self.needs_gaps else ()):
            if index and expanded[start - 1] == expanded[start] == self.placeholder:
                raise InvalidRequestError(
                    f"This model cannot tell images[{index - 1}] from images[{index}], since no "
                    "token stands between their placeholders. Put each between the tokens that "
                    "the chat template does, or send messages."
                )
        return expanded, placed

    def surround(self, text: str, images: ImageSet) -> str:
        """Adds the plain text that the processor puts around each placeholder, if it is absent."""
        first, *parts = text.split(self.placeholder_text)
        if len(parts) != len(images.expansions):
            return text
        decode = self.processor.tokenizer.decode
        for expansion, part in zip(images.expansions, parts, strict=True):
            if (self.placeholder_text + part).startswith(decode(expansion.token_ids[:2])):
                first += self.placeholder_text + part
            else:
                first += expansion.before + self.placeholder_text + expansion.after + part
        return first

    def _processed(
        self,
        key: tuple[int, ...],
        files: tuple[bytes, ...],
        options: dict[str, Any],
        context: float = math.inf,
    ) -> _Processed:
        # The engine asks too, and must not wait while another caller's images are processed.
        if found := self._find(key):
            return found
        with self._processing:
            if found := self._find(key):
                return found
            # Pillow is an extra, which a server of text does without.
            from rollout_grpc.multimodal.decoding import decode_images

            images = decode_images(files)
            self._check_fit(key, images, context)
            processed = self._process(key, images, options)
            with self._lock:
                return self._recent.get(key, lambda: processed)

    def _find(self, key: tuple[int, ...]) -> _Processed | None:
        with self._lock:
            return self._recent.find(key)

    def _check_fit(self, key: tuple[int, ...], images: Sequence[Any], context: float) -> None:
        """A thumbnail can become 50 MB of pixel values, so many are counted before any is kept.

        The processor's own estimate costs nothing. Images that it does not clear are processed a
        few at a time, so that a refusal rests on their real tokens.
        """
        if len(images) <= _FEW_IMAGES or self._estimate_tokens(images) <= context:
            return
        tokens = 0
        for at in range(0, len(images), _FEW_IMAGES):
            some = slice(at, at + _FEW_IMAGES)
            expansions = self._process(key[some], images[some], {}).expansions
            tokens += sum(len(expansion.token_ids) for expansion in expansions)
            if tokens > context:
                raise InvalidRequestError(
                    f"The first {at + len(expansions)} of the {len(images)} images take {tokens:,} "
                    f"tokens, but the context holds {context:,}. Send fewer or smaller ones.",
                    "images",
                )

    def _estimate_tokens(self, images: Sequence[Any]) -> float:
        """From the sizes alone, by the method that transformers offers to inference engines."""
        sizes = [(image.height, image.width) for image in images]
        try:
            estimate = self.processor._get_num_multimodal_tokens(image_sizes=sizes)
            return float(sum(estimate.num_image_tokens))
        except Exception:  # A few processors lack it, and the others refuse sizes as they like.
            return math.inf

    def _process(
        self, key: tuple[int, ...], images: Sequence[Any], options: dict[str, Any]
    ) -> _Processed:
        tokenizer = self.processor.tokenizer
        text = tokenizer.eos_token.join([self.placeholder_text] * len(images))
        try:
            inputs = self.processor(
                text=[text],
                images=[images],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        except Exception as error:  # Each processor has its own limits, on aspect ratio for one.
            raise InvalidRequestError(
                f"The model's processor refused the images: {error}"
            ) from error
        pixels = dict(inputs)
        tokens = pixels.pop("input_ids")
        pixels.pop("attention_mask", None)
        names = [name for name, value in pixels.items() if _is_per_token(name, value, tokens)]
        marks = {name: pixels.pop(name)[0].tolist() for name in names}
        token_ids = tokens[0].tolist()
        gaps = [at for at, token in enumerate(token_ids) if token == tokenizer.eos_token_id]
        bounds = zip(key, [-1, *gaps], [*gaps, len(token_ids)], strict=True)
        expansions = (self._expansion(d, token_ids, marks, a + 1, b) for d, a, b in bounds)
        return _Processed(tuple(expansions), pixels)

    def _expansion(
        self, digest: int, token_ids: list[int], marks: dict[str, list[int]], start: int, stop: int
    ) -> Expansion:
        special = [at for at in range(start, stop) if token_ids[at] in self._added]
        core, decode = slice(special[0], special[-1] + 1), self.processor.tokenizer.decode
        return Expansion(
            digest,
            tuple(token_ids[core]),
            {name: tuple(values[core]) for name, values in marks.items()},
            decode(token_ids[start : core.start]),
            decode(token_ids[core.stop : stop]),
        )

    def _encode(self, text: str) -> list[int]:
        token_ids: list[int] = self.processor.tokenizer.encode(text, add_special_tokens=False)
        return token_ids


def _digest(file: bytes, options: dict[str, Any]) -> int:
    # A caller must not be able to make two files collide, so this hash is a cryptographic one.
    return int.from_bytes(hashlib.sha256(repr(options).encode() + file).digest())


def _is_per_token(name: str, value: object, tokens: torch.Tensor) -> bool:
    return "type_ids" in name and isinstance(value, torch.Tensor) and value.shape == tokens.shape
