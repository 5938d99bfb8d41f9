"""Takes over the functions through which transformers' recurrent layers mix their tokens.

transformers has no interface for these, as it has for attention. But its layers pass their keyword
arguments on, so each function is wrapped to act as before unless it is given `step_recurrence`.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN

from rollout_grpc.ops.recurrence import Recurrence, ScanInputs


def intercept_recurrent_layers(model: nn.Module) -> None:
    for name in {type(module).__module__ for module in model.modules()}:
        names = vars(sys.modules[name])
        for function, ours in _FUNCTIONS.items():
            if function in names and not hasattr(names[function], "takes_recurrence"):
                names[function] = _wrapped(names[function], ours)


def _wrapped(own: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own)
    def either(*args: Any, step_recurrence: Recurrence | None = None, **kwargs: Any) -> Any:
        return ours(step_recurrence, *args, **kwargs) if step_recurrence else own(*args, **kwargs)

    either.takes_recurrence = True  # type: ignore[attr-defined]
    return either


def _convolution(
    recurrence: Recurrence,
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> torch.Tensor:
    if dilation != 1 or len(hidden_states) != 1:
        raise NotImplementedError("The convolution is dilated, or has a batch of its own.")
    out = recurrence.convolve(hidden_states[0].T.to(weight.dtype), weight, bias)
    if activation:
        out = ACT2FN[activation](out)
    return out.to(hidden_states.dtype).T[None]


def _gated_delta_rule(
    recurrence: Recurrence,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    pair = torch.stack([query[0], key[0]]).float()
    if use_qk_l2norm_in_kernel:
        pair *= pair.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
    pair[0] *= query.shape[-1] ** -0.5
    inputs = ScanInputs(pair[0], pair[1], value[0].float(), g[0].float().exp(), beta[0].float())
    return recurrence.scan(inputs).to(query.dtype)[None], None


def _mamba2(
    recurrence: Recurrence,
    hidden_states: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    *,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **others: Any,
) -> torch.Tensor:
    if others.get("z") is not None or others.get("return_final_states"):
        raise NotImplementedError("The scan has a gate, or wants its state back.")
    x, dt = hidden_states[0].float(), dt[0] if dt_bias is None else dt[0] + dt_bias.to(dt.dtype)
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    out = recurrence.scan(ScanInputs(c[0].float(), b[0].float(), x * dt[..., None], (dt * a).exp()))
    if (skip := others.get("D")) is not None:
        out.addcmul_(x, skip.float()[:, None])
    return out[None]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2,
}
