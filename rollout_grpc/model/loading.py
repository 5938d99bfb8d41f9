"""Reads a checkpoint, whole, or says in one line why it cannot."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rollout_grpc.core.errors import StartupError

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


class Checkpoint:
    """A model id on the Hugging Face Hub, or a folder."""

    def __init__(self, name: str) -> None:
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
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                self._source, trust_remote_code=False
            )
        if getattr(self.config, "quantization_config", None):
            raise StartupError(
                f"{name!r} is quantised, so a trainer's weights cannot replace its own. "
                "Serve the unquantised model."
            )

    def load_model(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        with self._reading("load the weights of"):
            model: PreTrainedModel
            model, report = AutoModelForCausalLM.from_pretrained(
                self._source, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
        # transformers fills a missing tensor with random values, and only warns.
        if missing := sorted(report["missing_keys"]):
            raise StartupError(
                f"The checkpoint {self._source!r} lacks {len(missing)} of the model's tensors, "
                f"such as {missing[0]}."
            )
        with self._reading("place"):
            module: torch.nn.Module = model
            module.to(device).eval().requires_grad_(False)
        return model

    def load_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """`None` for a folder without one, where transformers would make up an empty one."""
        if self._folder and not any(any(self._folder.glob(name)) for name in _TOKENIZER_FILES):
            return None
        with self._reading("load the tokenizer of"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self._source, trust_remote_code=False
            )
        return tokenizer

    @contextmanager
    def _reading(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub, safetensors and tokenizers share no base class.
            reason = " ".join(str(error).split())[:400] or type(error).__name__
            raise StartupError(f"Cannot {action} {self._source!r}: {reason}") from error


def end_of_sequence_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> frozenset[int]:
    """Those of the generation config, which is read for nothing else; or else the tokenizer's."""
    ids = getattr(model.generation_config, "eos_token_id", None)
    if ids is None and tokenizer is not None:
        ids = tokenizer.eos_token_id
    return frozenset([ids] if isinstance(ids, int) else ids or ())
