"""Loads an adapter from a PEFT folder on the server's own disk."""

from __future__ import annotations

from pathlib import Path

from safetensors import SafetensorError, safe_open

from rollout_grpc.backend import Weights
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.peft_folders import TENSOR_FILE, read_scales
from rollout_grpc.core.weights import (
    AdapterSpec,
    Batch,
    Chunk,
    DType,
    Manifest,
    TensorSpec,
    WeightUpdate,
)
from rollout_grpc.server.own_thread import on_own_thread


async def load_adapter_folder(weights: Weights, name: str, folder: Path) -> WeightUpdate:
    """Opens only the folder's configuration and its tensor file."""
    adapter = AdapterSpec.of(name, await on_own_thread(read_scales, folder))
    try:
        with await on_own_thread(safe_open, folder / TENSOR_FILE, "pt") as file:
            specs = tuple(
                TensorSpec(key, DType.FLOAT32, tuple(file.get_slice(key).get_shape()))
                for key in file.offset_keys()
            )

            def read(key: str) -> memoryview:
                return memoryview(file.get_tensor(key).float().numpy().tobytes())

            async with weights.begin(Manifest(tensors=specs, adapter=adapter)) as update:
                for index, spec in enumerate(specs):
                    data = await on_own_thread(read, spec.name)
                    await update.write(Batch(chunks=(Chunk(index, 0, data),)))
                return await update.commit()
    except (FileNotFoundError, SafetensorError) as error:
        raise InvalidRequestError(f"{str(folder)!r} cannot be read: {error}") from None
