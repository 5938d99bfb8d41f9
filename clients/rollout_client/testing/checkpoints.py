"""Whatever a test calls its model, as something that a server can load."""

from __future__ import annotations

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@contextlib.contextmanager
def checkpoint_of(model: Any, tokenizer: PreTrainedTokenizerBase | None) -> Iterator[str]:
    """An object is saved, so that the server shares no tensor with the trainer under test."""
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise ValueError(
                "tokenizer goes with a model object. An id or a folder brings its own."
            )
        yield os.fspath(model)
        return
    model = _plain(model)
    if tokenizer is None:
        tokenizer = _tokenizer_beside(model.name_or_path)
    with tempfile.TemporaryDirectory(prefix="rollout-model-") as folder:
        model.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        yield folder


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    """The first bar starts a thread that never ends."""
    from transformers.utils import logging

    def hidden(factory: Any, arguments: Any, options: dict[str, Any]) -> Any:
        return logging.EmptyTqdm(*arguments, **options)

    previous = logging.set_tqdm_hook(hidden)
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def _plain(model: Any) -> Any:
    """Without the wrappers of torch.compile, DDP and PEFT."""
    from transformers import PreTrainedModel

    if isinstance(model, PreTrainedModel):
        return model
    for wrapped in ("_orig_mod", "module"):
        if wrapped in getattr(model, "_modules", ()):
            return _plain(getattr(model, wrapped))
    if hasattr(model, "merge_and_unload"):
        return copy.deepcopy(model).merge_and_unload()
    raise TypeError(
        f"model must be an id, a folder or a transformers model, not a {type(model).__name__}."
    )


def _tokenizer_beside(source: str) -> PreTrainedTokenizerBase | None:
    from transformers import AutoTokenizer

    # transformers would make up an empty tokenizer for a folder without one.
    is_folder = os.path.isdir(source) or os.path.isabs(source)
    if not source or (is_folder and not os.path.exists(f"{source}/tokenizer_config.json")):
        return None
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(source)
    return tokenizer
