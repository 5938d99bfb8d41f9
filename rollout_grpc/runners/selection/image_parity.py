"""Compares a runner's logits for an image with those of the model and its processor."""

import io
import logging

import torch
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import dtype_of
from rollout_grpc.multimodal.encoder import Vision
from rollout_grpc.runners.interface import Context, Runner
from rollout_grpc.runners.selection.parity import agree
from rollout_grpc.scheduling.plan import Span

_log = logging.getLogger(__name__)

# One tile shows as much as many, and the vision tower is the slowest part of a start.
_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_TAIL = 4


class ImageParityCheck:
    """Make it before a runner has changed the model. It raises if no runner could take images."""

    def __init__(self, model: PreTrainedModel, vision: Vision) -> None:
        from PIL import Image  # An extra, which a server of text does without.

        reader, processor = vision.reader, vision.reader.processor
        picture, file = (
            Image.radial_gradient("L").convert("RGB").crop((0, 0, 112, 84)),
            io.BytesIO(),
        )
        picture.save(file, "PNG")
        options = {n: False for n in _TILING_OPTIONS if getattr(processor.image_processor, n, None)}
        images = reader.read((file.getvalue(),), **options)
        text = f"See{reader.placeholder_text}and say what it is, in a word."
        given = processor.tokenizer.encode(reader.surround(text, images), add_special_tokens=False)
        self._token_ids, self._placed = reader.expand(given, images, surround=False)
        inputs = processor(
            text=[text],
            images=[[picture]],
            add_special_tokens=False,
            return_tensors="pt",
            **options,
        )
        if tuple(inputs["input_ids"][0].tolist()) != self._token_ids:
            raise ValueError("its processor changes more of a prompt than the image placeholders")
        with vision.encoding_once(images, None):
            output = model(**{k: vision.moved(v) for k, v in inputs.items()}, use_cache=False)
        self._expected, self._dtype = output.logits[0, -_TAIL:], dtype_of(model)
        passed = vision.decoder_inputs(self._token_ids, self._placed, None)
        self.flat_obstacle = _flat_obstacle(passed, moves_positions=vision.moves_positions)
        """Why an image is more to the language model than embeddings and positions, if it is."""

    def passes(self, runner: Runner) -> bool:
        tokens, length = list(self._token_ids), len(self._token_ids)
        context = Context(tokens, images=self._placed)
        steps = [(0, length - 3), (length - 3, length - 2), (length - 2, length)]
        try:
            runner.allocate(length, states=1)
            logits = []
            for start, stop in steps:
                span = Span.of(tokens[start:stop], range(stop), start=start)
                span.logits = stop - start if start else 1
                logits.append(runner.forward([span], [context]))
        except Exception:  # A model that is called in a way it does not expect may raise anything.
            _log.warning("The parity check with an image has failed.", exc_info=True)
            return False
        return agree(torch.cat(logits), self._expected, self._dtype)


def _flat_obstacle(given: dict[str, object], *, moves_positions: bool) -> str | None:
    embeddings, positions = given.pop("inputs_embeds", None), given.pop("position_ids", None)
    if (getattr(positions, "ndim", 0) != 3) if moves_positions else (positions is not None):
        return "its images have positions of their own"
    if given.pop("attention_mask", None) is not None:
        return "its images have an attention mask of their own"
    others = [name for name, value in given.items() if isinstance(value, torch.Tensor | list)]
    if embeddings is None or others:
        return "its images reach the language model in more ways than as embeddings"
    return None
