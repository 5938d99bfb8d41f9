"""Reads a checkpoint, whole, or says in one line why it cannot."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rollout_grpc.core.errors import StartupError
from rollout_grpc.model.conventions import use_attention
from rollout_grpc.model.image_reader import ImageReader
from rollout_grpc.model.processors import load_processor, parts_template
from rollout_grpc.model.text import NO_VISION, TextCodec

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


class Checkpoint:
    """A model id on the Hugging Face Hub, or a folder."""

    def __init__(self, name: str, *, trust_remote_code: bool = False) -> None:
        self._trust = {"trust_remote_code": trust_remote_code}
        self._source = os.path.expanduser(name)
        self._folder = Path(self._source) if os.path.isdir(self._source) else None
        if self._folder is None:
            if os.path.exists(self._source) or name.startswith((".", "/", "~")):
                raise StartupError(f"{name!r} is not a folder. Give a model's folder or its id.")
        elif not (self._folder / "config.json").exists():
            adapter = (self._folder / "adapter_config.json").exists()
            hint = "It holds an adapter: serve its base model." if adapter else "It is no model."
            raise StartupError(f"The folder {name!r} has no config.json. {hint}")
        with self._reading("find the model"):
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(self._source, **self._trust)
        if self.config.is_encoder_decoder:
            raise StartupError(
                f"{name!r} is an encoder-decoder model, not a causal language model."
            )
        if not getattr(self.config.get_text_config(decoder=True), "vocab_size", None):
            raise StartupError(f"{name!r} has no vocabulary, so it is not a language model.")
        if type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            self.config, "is_decoder", True
        ):
            raise StartupError(
                f"{name!r} is an encoder ({self.config.model_type}), not a causal language model."
            )
        self._has_vision = _has_vision(self.config)
        if getattr(self.config, "quantization_config", None):
            raise StartupError(
                f"{name!r} is quantised, so a trainer's weights cannot replace its own. "
                "Serve the unquantised model."
            )

    def load_model(
        self, dtype: torch.dtype, device: torch.device, **placement: Any
    ) -> PreTrainedModel:
        """`placement` goes to `from_pretrained`, which then decides where the weights lie."""
        loader: Any = AutoModelForImageTextToText if self._has_vision else AutoModelForCausalLM
        with self._reading("load the weights of"):
            loaded: tuple[PreTrainedModel, dict[str, Any]] = loader.from_pretrained(
                self._source, dtype=dtype, output_loading_info=True, **self._trust, **placement
            )
        model, report = loaded
        # transformers fills a missing tensor with random values, and only warns.
        if missing := sorted(report["missing_keys"]):
            raise StartupError(
                f"The checkpoint {self._source!r} lacks {len(missing)} of the model's tensors, "
                f"such as {missing[0]}."
            )
        with self._reading("place"):
            module: torch.nn.Module = model
            (module if placement else module.to(device)).eval().requires_grad_(False)
        if getattr(model.config.get_text_config(decoder=True), "attn_logit_softcapping", None):
            use_attention(model, "eager")  # The default attention leaves the cap out.
        return model

    def load_codec(self) -> tuple[TextCodec, ImageReader | str]:
        """Also returns what reads images, or why nothing does."""
        tokenizer, template = self._load_tokenizer(), None
        images: ImageReader | str = NO_VISION
        if self._has_vision:
            try:
                images = ImageReader(load_processor(self._source, self.config, **self._trust))
            except Exception as error:  # A processor may lack files, packages or an image token.
                images = (
                    "The server takes no images, since it cannot use the model's processor "
                    f"(which needs rollout-grpc[vision]): {_one_line(error)}"
                )
            template = None if tokenizer is None else parts_template(self._source, tokenizer)
        codec = TextCodec(
            tokenizer,
            model_type=self.config.model_type,
            chat_template=template,
            image_refusal=images if isinstance(images, str) else "",
        )
        return codec, images

    def _load_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """`None` for a folder without one, where transformers would make up an empty one."""
        if self._folder and not any(any(self._folder.glob(name)) for name in _TOKENIZER_FILES):
            return None
        with self._reading("load the tokenizer of"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self._source, **self._trust
            )
        return tokenizer

    @contextmanager
    def _reading(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub, safetensors and tokenizers share no base class.
            reason = _one_line(error)
            if "trust_remote_code" in str(error):
                reason = "It brings its own code. If you trust that, pass --trust-remote-code."
            raise StartupError(f"Cannot {action} {self._source!r}: {reason}") from error


def _has_vision(config: PreTrainedConfig) -> bool:
    """Some families also have a class for their text alone, which a checkpoint may name."""
    kind = type(config)
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "AutoModelForImageTextToText" in getattr(config, "auto_map", ())
    whole: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    text: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, whole)
    return text is whole or text.__name__ not in (config.architectures or ())


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def end_of_sequence_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> frozenset[int]:
    """Those of the generation config, which is read for nothing else; or else the tokenizer's."""
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ids is None and tokenizer is not None:
        ids = tokenizer.eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or ())
