"""Notices tensors that another thread changes while they are being read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rollout_client.weights.tensors import is_torch_tensor
from rollout_grpc.core.catalog import first_few
from rollout_grpc.core.errors import ConflictError

if TYPE_CHECKING:
    import torch

_SAMPLED_TENSORS = 8
_SAMPLED_VALUES = 256


class ChangeCheck:
    """Torch counts the in-place operations on a tensor, but not a fused optimizer's step.

    So with `sample`, a few values of a few tensors are compared too. Their memory must last.
    """

    def __init__(self, pairs: Iterable[tuple[str, object]], *, sample: bool = False) -> None:
        tensors = [(name, tensor) for name, tensor in pairs if is_torch_tensor(tensor)]
        self._counts = [(name, t, t._version) for name, t in tensors if not t.is_inference()]
        plain = [(name, t) for name, t in tensors if sample and _is_plain(t)]
        trained = [(name, t) for name, t in plain if t.requires_grad] or plain
        # An odd stride, so that it does not meet only one of LoRA's two factors.
        chosen = trained[:: len(trained) // _SAMPLED_TENSORS | 1]
        self._samples = [(name, t, _first_bytes(t).clone()) for name, t in chosen]

    def check(self) -> None:
        changed = [name for name, tensor, count in self._counts if tensor._version != count] or [
            name for name, tensor, kept in self._samples if not _first_bytes(tensor).equal(kept)
        ]
        if changed:
            raise ConflictError(
                f"{first_few(changed)} changed while the weights were being read, which would mix "
                "two versions of them. Nothing was committed. Hold the optimizer until the call "
                "returns, or pass a copy of the tensors."
            )


def _is_plain(tensor: torch.Tensor) -> bool:
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        return False
    is_dense = tensor.layout is torch.strided and tensor.is_contiguous()
    return is_dense and tensor.is_floating_point() and tensor.numel() > 1


def _first_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """As bytes, a NaN equals itself."""
    import torch

    return tensor.detach().view(-1)[:_SAMPLED_VALUES].view(torch.uint8)
