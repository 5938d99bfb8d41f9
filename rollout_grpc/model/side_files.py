"""What a checkpoint holds beside its weights: the config, the tokenizer and the processor."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollout_grpc.core.weights import DType
from rollout_grpc.model.loading import Checkpoint

# A trainer's folder holds much else, such as its optimizer's state and its arguments.
_PATTERNS = (
    "generation_config.json",
    "*processor_config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "tokenizer.model",
    "vocab.*",
    "merges.txt",
)


def read_side_files(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase | None, dtype: DType
) -> dict[str, bytes]:
    """By name. Read them at start-up, since a trainer may delete or overwrite the checkpoint."""
    folder = checkpoint.local_folder()
    config = json.loads((folder / "config.json").read_bytes())
    config.pop("transformers_weights", None)  # It names another file than model.safetensors.
    patterns = [*_PATTERNS, *(tokenizer.vocab_files_names.values() if tokenizer else ())]
    if checkpoint.options["trust_remote_code"]:
        patterns.append("*.py")
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}
    config = _with_dtype(config | {"dtype": dtype}, dtype)
    return {"config.json": json.dumps(config, indent=2).encode(), **files}


def _with_dtype(config: Any, dtype: DType) -> Any:
    """transformers loads a model, and each of its parts, in the dtype that the config states."""
    if not isinstance(config, dict):
        return config
    return {
        key: dtype if key in ("dtype", "torch_dtype") else _with_dtype(value, dtype)
        for key, value in config.items()
    }
