"""What a LoRA adapter may be: its tensors' names, the modules that it may adapt, and its limits."""

import re

MAX_ADAPTERS = 256
MAX_RANK = 1024
# All adapters together may be as large as the model, and in any case this large.
MIN_ADAPTER_ROOM_BYTES = 1 << 30

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_OTHER_MODALITY = re.compile(
    r"vision|visual|image|audio|connector|projector|perceiver|cross_?att|encoder_attn"
)


def factor_name(module: str, factor: str) -> str:
    return f"{module}.lora_{factor}.weight"


def split_factor_name(name: str) -> tuple[str, str] | None:
    """The module's name, and "A" or "B"."""
    match = _FACTOR.fullmatch(name)
    return (match[1], match[2]) if match else None


def why_not_adaptable(module: str) -> str | None:
    """An adapter acts on some rows of a batch, so its modules must see one row for each token.

    Going by the name lets a trainer and a server agree without asking each other.
    """
    parts = module.split(".")
    if _OTHER_MODALITY.search(module):
        return "outside the language model"
    if "experts" in parts or "local_experts" in parts:
        return "a routed expert"
    if not any(part.isdigit() for part in parts):
        return "outside the decoder's layers"
    return None
