"""The ways to multiply in a linear layer on a CPU, and the probe that chooses among them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from torch.nn import functional

Matmul = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]

FEW_ROWS = 48
"""Up to here a product is limited by memory, and beyond it by arithmetic."""

_PROBE_BYTES = 32 << 20
# One timing on a busy machine is rough, so a matmul must be clearly faster to displace the first.
_CLEARLY_FASTER = 1.5


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if not x.numel():
        return functional.linear(x, weight, bias)
    out: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


def torch_matmuls(dtype: torch.dtype) -> dict[str, Matmul]:
    """oneDNN's operator is private, so it is offered only after it has given a right answer."""
    x, weight = torch.arange(12).view(3, 4).to(dtype), torch.arange(8).view(2, 4).to(dtype)
    try:
        works = onednn_linear(x, weight, x[0, :2]).equal(functional.linear(x, weight, x[0, :2]))
    except (AttributeError, RuntimeError):
        works = False
    return ({"oneDNN": onednn_linear} if works else {}) | {"torch": functional.linear}


def fastest(matmuls: Mapping[str, Matmul], layers: Sequence[nn.Linear], rows: int) -> str:
    """Times the matmuls, in turns, on the model's first layers. The first matmul is preferred."""
    first = next(iter(matmuls))
    weights: list[torch.Tensor] = []
    room = _PROBE_BYTES
    for layer in layers:
        weights.append(layer.weight[: max(1, room // layer.weight[0].nbytes)])
        room -= weights[-1].nbytes
        if room <= 0:
            break
    if len(matmuls) == 1 or room > 0:  # In a model this small, the products do not matter.
        return first
    inputs = [weight.new_ones((rows, weight.shape[1])) for weight in weights]
    seconds = dict.fromkeys(matmuls, math.inf)
    for _ in range(3):
        for name, matmul in matmuls.items():
            began = time.perf_counter()
            for x, weight in zip(inputs, weights, strict=True):
                matmul(x, weight, None)
            seconds[name] = min(seconds[name], time.perf_counter() - began)
    seconds[first] /= _CLEARLY_FASTER
    return min(seconds, key=seconds.__getitem__)
