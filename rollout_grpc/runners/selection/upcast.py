"""Runs a 16-bit model in float32 for a moment, where rounding cannot hide a fault."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from rollout_grpc.model.devices import free_memory

_NARROW = (torch.bfloat16, torch.float16)


@contextmanager
def upcast(model: nn.Module) -> Iterator[None]:
    """The model's own tensors are set aside, and never changed.

    Where a whole copy would not fit, each layer is copied only while it runs.
    """
    narrow = [tensor for tensor in model.parameters() if tensor.dtype in _NARROW]
    size = 2 * sum(tensor.nbytes for tensor in narrow)
    layers = list(_layers(model)) if narrow and size > free_memory(narrow[0].device) // 4 else []
    inner = {module for layer in layers for module in layer.modules()}
    with ExitStack() as stack:
        stack.enter_context(_copied([m for m in model.modules() if m not in inner]))
        for layer in layers:
            stack.enter_context(_copied_while_running(layer))
        yield


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)


@contextmanager
def _copied_while_running(layer: nn.Module) -> Iterator[None]:
    with ExitStack() as running:

        def enter(*_: object) -> None:
            running.enter_context(_copied(list(layer.modules())))

        with (
            layer.register_forward_pre_hook(enter),
            layer.register_forward_hook(lambda *_: running.close(), always_call=True),
        ):
            yield


@contextmanager
def _copied(modules: Sequence[nn.Module]) -> Iterator[None]:
    tables: list[dict[str, Any]] = [t for m in modules for t in (m._parameters, m._buffers)]
    narrow = [
        (table, name, tensor)
        for table in tables
        for name, tensor in table.items()
        if tensor is not None and tensor.dtype in _NARROW
    ]
    copies = {tensor: tensor.float() for tensor in {tensor for *_, tensor in narrow}}
    for table, name, tensor in narrow:
        table[name] = copies[tensor]
    try:
        yield
    finally:
        for table, name, tensor in narrow:
            table[name] = tensor
