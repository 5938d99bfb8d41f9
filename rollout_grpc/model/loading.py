"""Reads a checkpoint, whole, or says in one line why it cannot."""

import json
import os
import re
from collections.abc import Iterable, Iterator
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
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
from transformers.utils.hub import cached_file

from rollout_grpc.core.errors import StartupError
from rollout_grpc.model.conventions import use_attention

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")
_OTHER_TASKS = re.compile("Classification|QuestionAnswering|MultipleChoice|Reward|Regression")
_OTHER_HEADS = re.compile(r"(score|classifier|qa_outputs)\.")


class Checkpoint:
    """A model id on the Hugging Face Hub, or a folder."""

    def __init__(
        self,
        name: str,
        *,
        revision: str | None = None,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.revision, self.chat_template = revision, chat_template
        self.options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        """For every `from_pretrained`."""
        if revision is not None:
            self.options["revision"] = revision
        self.source = os.path.expanduser(name)
        self._folder = Path(self.source) if os.path.isdir(self.source) else None
        if self._folder is None:
            if os.path.exists(self.source) or name.startswith((".", "/", "~")):
                raise StartupError(f"{name!r} is not a folder. Give a model's folder or its id.")
        elif revision is not None:
            raise StartupError(f"--revision is for a model on the Hub, and {name!r} is a folder.")
        elif not (self._folder / "config.json").exists():
            adapter = (self._folder / "adapter_config.json").exists()
            hint = "It holds an adapter: serve its base model." if adapter else "It is no model."
            raise StartupError(f"The folder {name!r} has no config.json. {hint}")
        with self._reading("find the model"):
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(self.source, **self.options)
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
        if (named := self.config.architectures) and all(map(_OTHER_TASKS.search, named)):
            raise self._not_a_language_model(f"it is a {named[0]}")
        self.unused_tensors: list[str] = []
        """The checkpoint's tensors that the loaded model has no place for."""
        self.has_vision = _has_vision(self.config)
        if getattr(self.config, "quantization_config", None):
            raise StartupError(
                f"{name!r} is quantised, so a trainer's weights cannot replace its own. "
                "Serve the unquantised model."
            )

    def load_model(
        self, dtype: torch.dtype, device: torch.device, **placement: Any
    ) -> PreTrainedModel:
        """`placement` goes to `from_pretrained`, which then decides where the weights lie."""
        loader: Any = AutoModelForImageTextToText if self.has_vision else AutoModelForCausalLM
        with self._reading("load the weights of"):
            loaded: tuple[PreTrainedModel, dict[str, Any]] = loader.from_pretrained(
                self.source, dtype=dtype, output_loading_info=True, **self.options, **placement
            )
        model, report = loaded
        self.unused_tensors = sorted(report["unexpected_keys"])
        # With tied embeddings no tensor is missing, and transformers would make up the head.
        head = next(filter(_OTHER_HEADS.match, self.unused_tensors), None)
        if head and type(model).__name__ not in (self.config.architectures or ()):
            raise self._not_a_language_model(f"its head is {head!r}")
        # transformers fills a missing tensor with random values, and only warns.
        if missing := sorted(report["missing_keys"]):
            raise StartupError(
                f"The checkpoint {self.source!r} lacks {len(missing)} of the model's tensors, "
                f"such as {missing[0]}."
            )
        with self._reading("place"):
            module: torch.nn.Module = model
            (module if placement else module.to(device)).eval().requires_grad_(False)
        if getattr(model.config.get_text_config(decoder=True), "attn_logit_softcapping", None):
            use_attention(model, "eager")  # The default attention leaves the cap out.
        if _has_unaligned_experts(model):
            model.set_experts_implementation("eager")
        return model

    def end_of_sequence_ids(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
    ) -> frozenset[int]:
        """The tokenizer's and the generation config's, which is read for nothing else."""
        stated = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        # transformers takes a file that it cannot parse for one that is absent.
        if self._folder and (file := self._folder / "generation_config.json").exists():
            with self._reading("read generation_config.json in"):
                stated = json.loads(file.read_bytes()).get("eos_token_id")
        listed = stated if isinstance(stated, list) else [] if stated is None else [stated]
        if any(type(number) is not int for number in listed):
            raise StartupError(
                f"The generation config of {self.source!r} has the eos_token_id {stated!r}, "
                "but that must be a token id or a list of them."
            )
        # The model's config comes last, since it often holds its family's default.
        text = self.config.get_text_config(decoder=True)
        own = _ids(listed) | _ids(getattr(tokenizer, "eos_token_id", None))
        return own or _ids(getattr(text, "eos_token_id", None))

    def load_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """`None` for a folder without one, where transformers would make up an empty one."""
        tokenizer = self._own_tokenizer()
        if self.chat_template is None:
            return tokenizer
        if tokenizer is None:
            raise StartupError(f"--chat-template needs a tokenizer, and {self.source!r} has none.")
        tokenizer.chat_template = self.chat_template
        chat = [{"role": "user", "content": "Hello"}]
        try:
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may raise anything.
            raise StartupError(
                f"--chat-template fails on a plain chat: {one_line(error)}"
            ) from error
        return tokenizer

    def _own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        if self._folder and not any(any(self._folder.glob(name)) for name in _TOKENIZER_FILES):
            return None
        with self._reading("load the tokenizer of"):
            # mistral-common's back end has no chat template, and lists no special tokens.
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.source, mistral_format=False, **self.options
            )
            complete = tokenizer.eos_token and tokenizer.chat_template
            if complete or not (tekken := self._file("tekken.json")):
                return tokenizer
            converted: PreTrainedTokenizerBase = convert_tekken_tokenizer(tekken)
        if tokenizer.eos_token:
            tokenizer.chat_template = converted.chat_template
            return tokenizer
        converted.add_bos_token = True
        return converted

    def local_folder(self) -> Path:
        """For a model from the Hub, the one in its cache that holds the files read so far."""
        return self._folder or Path(str(self._file("config.json"))).parent

    def _file(self, name: str) -> str | None:
        return cached_file(
            self.source,
            name,
            revision=self.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    def _not_a_language_model(self, reason: str) -> StartupError:
        return StartupError(
            f"{self.source!r} was not trained to predict the next token: {reason}. "
            "Serve the language model that it was made from."
        )

    @contextmanager
    def _reading(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub, safetensors and tokenizers share no base class.
            reason = one_line(error)
            if isinstance(error, KeyError):
                reason = f"The key or name {reason} is missing or unknown. Check its JSON files."
            if "trust_remote_code" in str(error):
                reason = "It brings its own code. If you trust that, pass --trust-remote-code."
            raise StartupError(f"Cannot {action} {self.source!r}: {reason}") from error


def _has_vision(config: PreTrainedConfig) -> bool:
    """Some families also have a class for their text alone, which a checkpoint may name."""
    kind = type(config)
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "AutoModelForImageTextToText" in getattr(config, "auto_map", ())
    whole: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    text: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, whole)
    return text is whole or text.__name__ not in (config.architectures or ())


def _has_unaligned_experts(model: PreTrainedModel) -> bool:
    """torch's grouped product, which is the default, takes only rows of a multiple of 16 bytes."""
    experts = (module for module in model.modules() if hasattr(module, "is_transposed"))
    weights = (weight for module in experts for weight in module.parameters() if weight.ndim == 3)
    return any(size * weight.itemsize % 16 for weight in weights for size in weight.shape[1:])


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def _ids(value: int | Iterable[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())
