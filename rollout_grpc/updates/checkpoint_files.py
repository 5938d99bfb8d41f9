"""The served weights as the files of a checkpoint, or an adapter as those of a PEFT folder."""

import asyncio
import json
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

import torch

from rollout_grpc.core.adapters import factor_name, split_factor_name
from rollout_grpc.core.files import FilePiece
from rollout_grpc.core.peft_folders import CONFIG_FILE, TENSOR_FILE
from rollout_grpc.core.weights import AdapterSpec, DType, TensorSpec
from rollout_grpc.updates.export import Export
from rollout_grpc.weights.store import WeightStore

_SAFETENSORS_DTYPES = {
    DType.FLOAT32: "F32",
    DType.BFLOAT16: "BF16",
    DType.FLOAT16: "F16",
    DType.INT64: "I64",
}


def checkpoint_tensors(
    store: WeightStore,
) -> tuple[list[TensorSpec], Callable[[str], torch.Tensor]]:
    """The tensors that `save_pretrained` would write, and a way to read each by its name."""
    # A tied tensor may be converted under each of its names, and is saved under the first.
    saved = {
        part: conversion
        for part, conversion in store.conversions.items()
        if conversion.saver is store.model and conversion.targets == part.part_of
    }
    conversions = {part.name: conversion for part, conversion in saved.items()}
    replaced = {name for part in saved for name in part.part_of}
    tensors = [*(tensor for tensor in store.tensors if tensor.name not in replaced), *saved]
    # The widest first, so that each is aligned in the file.
    tensors.sort(key=lambda tensor: -tensor.dtype.itemsize)
    parts_of = lru_cache(1)(store.served_parts)

    def read(name: str) -> torch.Tensor:
        if name in conversions:
            return parts_of(conversions[name])[name].contiguous()
        return store.served(name)

    return [TensorSpec(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors], read


async def checkpoint_files(
    export: Export, side_files: Mapping[str, bytes], model: str
) -> AsyncGenerator[FilePiece, None]:
    """`side_files` go with the model's own weights, and an adapter names `model` as its base."""
    specs, version = export.manifest.tensors, export.manifest.policy_version or 0
    file = "model.safetensors"
    if adapter := export.manifest.adapter:
        file, side_files = TENSOR_FILE, {CONFIG_FILE: _peft_config(adapter, specs, model)}
        specs = tuple(replace(spec, name=f"base_model.model.{spec.name}") for spec in specs)
    for name, data in side_files.items():
        yield FilePiece(name, data, version)
    yield FilePiece(file, await asyncio.to_thread(_safetensors_header, specs), version)
    async for batch in export.batches():
        yield FilePiece(file, b"".join(chunk.data for chunk in batch.chunks), version)


def _safetensors_header(specs: Iterable[TensorSpec]) -> bytes:
    """The library writes a file only from tensors that are all in memory at once."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for spec in specs:
        start, end = end, end + math.prod(spec.shape) * spec.dtype.itemsize
        dtype = _SAFETENSORS_DTYPES[spec.dtype]
        entries[spec.name] = {"dtype": dtype, "shape": spec.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def _peft_config(adapter: AdapterSpec, specs: Iterable[TensorSpec], model: str) -> bytes:
    shapes = {spec.name: spec.shape for spec in specs}
    modules = dict.fromkeys(parts[0] for name in shapes if (parts := split_factor_name(name)))
    ranks = {module: shapes[factor_name(module, "A")][0] for module in modules}
    alphas = {m: adapter.module_scales.get(m, adapter.scale) * rank for m, rank in ranks.items()}
    rank = max(ranks.values())
    alpha = adapter.scale * rank
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "target_modules": list(modules),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
    }
    return json.dumps(config, indent=2).encode()
