"""PEFT's configuration, and the folders that it saves."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollout_grpc.core.adapters import split_factor_name, why_not_adaptable
from rollout_grpc.core.catalog import quoted, unwrap
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.tensor_files import read_shapes

CONFIG_FILE = "adapter_config.json"
TENSOR_FILE = "adapter_model.safetensors"

# Options that leave the forward pass at `scale * B @ A @ x`. Any other that is set, those of later
# PEFT releases included, is taken to change it.
_PLAIN_OPTIONS = frozenset(
    """alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config
    ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights
    layers_pattern layers_to_transform loftq_config lora_alpha lora_dropout lora_ga_config
    megatron_core peft_type peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules task_type use_rslora velora_config""".split()  # noqa: SIM905
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")


def why_not_plain(config: Mapping[str, Any]) -> str | None:
    """Why an adapter with this configuration is more than its factors and scales."""
    kind = config.get("peft_type")
    if kind != "LORA":
        return f"its peft_type is {quoted(str(getattr(kind, 'value', kind)))}, not 'LORA'"
    for option, value in config.items():
        if value and option not in _PLAIN_OPTIONS and not option.startswith("_"):
            return f"it sets {quoted(option)}"
    return why_base_differs(config)


def why_base_differs(config: Mapping[str, Any]) -> str | None:
    if config.get("bias", "none") != "none":
        return "it trains the base model's biases"
    init = config.get("init_lora_weights", True)
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        return f"its init_lora_weights, {quoted(str(init))}, changes the base weights"
    return None


def is_adapter_folder(path: str | os.PathLike[str]) -> bool:
    """Whether it holds a PEFT adapter, and no whole model beside it."""
    folder = Path(path).expanduser()
    return (folder / CONFIG_FILE).is_file() and not any(folder.glob("model.safetensors*"))


def read_scales(folder: Path) -> dict[str, float]:
    """By module. Reads no tensor data, and refuses a folder that cannot be served as an adapter."""
    where = repr(str(folder))
    for name in (CONFIG_FILE, TENSOR_FILE):
        if not (folder / name).is_file():
            raise InvalidRequestError(
                f"{where} has no {name}. Give a folder that PEFT saved with safetensors."
            )
    shapes = read_shapes(folder / TENSOR_FILE)
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        _check_types(config)
        reason = why_not_plain(config) or next(filter(None, map(_why_no_factor, shapes)), None)
        if reason is None:
            return dict(_scale(config, name, list(shape)) for name, shape in shapes.items())
    except (OSError, re.error, ArithmeticError, *_WRONG_VALUES) as error:
        raise InvalidRequestError(f"The adapter in {where} cannot be read: {error}") from None
    raise InvalidRequestError(
        f"The adapter in {where} cannot be served as an adapter, since {reason}. "
        "Load it onto its base model with PEFT, and push that model: it is then sent merged."
    )


_WRONG_VALUES = (ValueError, TypeError, AttributeError, LookupError)


def _check_types(config: object) -> None:
    """Python would take the text "false" for true, and true for the number 1."""
    if not isinstance(config, dict):
        raise ValueError(f"{CONFIG_FILE} holds no JSON object.")
    numbers = {name: config[name] for name in ("r", "lora_alpha") if name in config}
    for option in ("rank_pattern", "alpha_pattern"):
        numbers |= {f"{option}[{quoted(p)}]": v for p, v in (config.get(option) or {}).items()}
    for name, value in numbers.items():
        if type(value) not in (int, float):
            raise ValueError(f"{name} is {json.dumps(value):.40}, but must be a number.")
    if (value := config.get("use_rslora")) not in (True, False, None):
        raise ValueError(f"use_rslora is {json.dumps(value):.40}, but must be true or false.")


def why_not_servable(config: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """Why the tensors of these names, which PEFT would save with `config`, are no plain LoRA."""
    return why_not_plain(config) or next(filter(None, map(_why_no_factor, names)), None)


def scales_of(config: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, float]:
    """By module, for factors of these shapes."""
    return dict(_scale(config, name, list(shape)) for name, shape in shapes.items())


def _why_no_factor(name: str) -> str | None:
    if not (split := split_factor_name(name)):
        return f"it holds {quoted(name)}, which is no LoRA factor"
    module = unwrap(split[0])
    reason = why_not_adaptable(module)
    return reason and f"it adapts {quoted(module)}, which is {reason}"


def _scale(config: Mapping[str, Any], name: str, shape: list[int]) -> tuple[str, float]:
    module, factor = split_factor_name(unwrap(name)) or ("", "")
    rank = _setting(config.get("rank_pattern"), module, config.get("r", 8))
    alpha = _setting(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
    if shape[0 if factor == "A" else -1] != rank:
        raise ValueError(f"{quoted(name)} has shape {shape}, but its configured rank is {rank!r}.")
    return module, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _setting(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """A pattern matches the end of a module's name, from a dot on. The first match counts."""
    matches = (v for p, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({p})", module))
    return next(matches, default)
