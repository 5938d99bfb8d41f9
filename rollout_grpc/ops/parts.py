"""Recognises the parts of a model that have faster forms, by what they do and not by their names.

Nothing here changes a model, or depends on its device.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from transformers import PreTrainedModel

ROTARY_FUNCTION = "apply_rotary_pos_emb"
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class RmsNorm(NamedTuple):
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last dimension, in float32."""

    eps: float
    offset: float
    rounds_first: bool
    """It rounds to the input's dtype before it multiplies by the weight, as well as after."""

    def __call__(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        unit = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + self.eps)
        unit = unit.to(x.dtype) if self.rounds_first else unit
        return (unit * (self.offset + weight.float())).to(x.dtype)


class GatedMlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`"""

    gate: nn.Linear
    up: nn.Linear
    down: nn.Linear
    activation: str
    """A key of `ACTIVATIONS`."""


def rms_norm_of(module: nn.Module) -> RmsNorm | None:
    """The norm that the module computes, if it is one."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (isinstance(weight, torch.Tensor) and weight.ndim == 1 and isinstance(eps, float)):
        return None
    if len(module.state_dict()) != 1 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    # The smallest rows show where eps goes, and the largest would show a clamp.
    x, weight = _random(2, 4, len(weight))
    x, weight = x * torch.tensor([[1e-4], [1e-2], [1.0], [1e4]]), weight[0]
    with suppress(Exception):  # Another kind of module may raise anything on these.
        own = functional_call(module, {"weight": weight}, x)
        for offset in (0.0, 1.0):
            if _same(own, RmsNorm(eps, offset, False)(x, weight)):
                x, weight = x.bfloat16(), weight.bfloat16()
                own = functional_call(module, {"weight": weight}, x)
                forms = [RmsNorm(eps, offset, rounds_first) for rounds_first in (False, True)]
                if own.dtype == x.dtype:
                    return min(forms, key=lambda form: int((form(x, weight) != own).sum()))
    return None


def gated_mlp_of(module: nn.Module) -> GatedMlp | None:
    """The module's parts, if its forward pass is a gated MLP and nothing more."""
    match _gated_product(module, linears=3):
        case _Call(gate, x), _Call(up, same), down, activation if (
            x is same and type(x) is _Formula and type(gate) is type(up) is nn.Linear
        ):
            return GatedMlp(gate, up, down, activation)
    return None


def joined_mlp_of(module: nn.Module) -> GatedMlp | None:
    """Likewise for one whose `gate` and `up` are one layer, with the gate's outputs first."""
    match _gated_product(module, linears=2):
        case _Half(both, 0), _Half(same, 1), down, activation if (
            both is same and type(both.argument) is _Formula and type(both.module) is nn.Linear
        ):
            return GatedMlp(both.module, both.module, down, activation)
    return None


def gate_of(experts: Any) -> str | None:
    """The activation, if the experts compute `activation(gate) * up` from halves in that order."""
    with suppress(Exception):  # It does something else to its input, and may raise anything.
        if experts.gate_up_proj.shape[1] == 2 * experts.down_proj.shape[2]:
            match type(experts)._apply_gate(_on_formulas(experts), _Call(None, None)):
                case _Product(_Call(activation, _Half(_, 0)), _Half(_, 1)):
                    return _activation_of(activation)
    return None


def projections_of_one_input(model: PreTrainedModel) -> list[list[nn.Linear]]:
    """Linear layers of one module that are given the same tensor, in the order of their calls.

    They are attention's query, key and value projections, and an MLP's gate and up projections.
    It runs the model, so call it before a runner has changed the model's attention.
    """
    calls: dict[nn.Module, list[tuple[nn.Linear, torch.Tensor]]] = defaultdict(list)

    def note(parent: nn.Module, linear: nn.Linear, inputs: tuple[torch.Tensor, ...]) -> None:
        calls[parent] += [(linear, x) for x in inputs]

    with ExitStack() as hooks:
        for parent in model.get_decoder().modules():
            for child in parent.children():
                if type(child) is nn.Linear:
                    hooks.enter_context(child.register_forward_pre_hook(partial(note, parent)))
        model(input_ids=torch.arange(2, device=model.device)[None], use_cache=False)
    called = [linear for made in calls.values() for linear, _ in made]
    groups: dict[tuple[nn.Module, int], list[nn.Linear]] = defaultdict(list)
    for parent, made in calls.items():
        for linear, x in made:
            if called.count(linear) == 1:
                groups[parent, id(x)].append(linear)
    return [group for group in groups.values() if len(group) > 1]


def rotary_of(module: nn.Module) -> Callable[..., Any] | None:
    """The function that the module's forward pass calls to turn its queries and keys, if that pairs
    each head's first half with its second. It takes `(query, key, cos, sin)`."""
    forward = inspect.unwrap(type(module).forward)
    if not inspect.isfunction(forward) or ROTARY_FUNCTION not in forward.__code__.co_names:
        return None
    (query, key), (cos, sin) = _random(2, 1, 2, 3, 8), _random(2, 1, 3, 8)
    with suppress(Exception):  # One of another kind may raise anything on these.
        function: Callable[..., Any] = forward.__globals__[ROTARY_FUNCTION]
        turned = [x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin for x in (query, key)]
        if _same(torch.stack(function(query, key, cos, sin)), torch.stack(turned)):
            return function
    return None


class _Formula:
    """Stands in for a tensor. It can be given to a module or to SiLU, and multiplied by another."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        plain = function is functional.silu and not any((kwargs or {}).values())
        return _Call(nn.SiLU(), *args) if plain else NotImplemented

    def __mul__(self, other: object) -> "_Product":
        return _Product(self, other)


@dataclass
class _Call(_Formula):
    module: Any
    argument: object

    def chunk(self, chunks: int, dim: int) -> "tuple[_Half, ...]":
        return (_Half(self, 0), _Half(self, 1)) if (chunks, dim) == (2, -1) else ()


@dataclass
class _Half(_Formula):
    whole: _Call
    index: int


@dataclass
class _Product(_Formula):
    left: object
    right: object


def _gated_product(module: nn.Module, linears: int) -> tuple[object, object, nn.Linear, str] | None:
    """`gate`, `up`, `down` and `activation`, if it computes `down(activation(gate) * up)`."""
    kinds = [type(child) for child in module.children()]
    if kinds.count(nn.Linear) != linears or len(kinds) > linears + 1:
        return None
    match _formula_of(module):
        case _Call(down, _Product(left, right)) if type(down) is nn.Linear:
            for gated, up in ((left, right), (right, left)):
                if isinstance(gated, _Call) and (activation := _activation_of(gated.module)):
                    return gated.argument, up, down, activation
    return None


def _on_formulas(module: nn.Module) -> Any:
    """A copy whose children give formulas."""
    stand_in: Any = copy.copy(module)
    stand_in._modules = {name: partial(_Call, child) for name, child in module.named_children()}
    return stand_in


def _formula_of(module: nn.Module) -> object:
    with suppress(Exception):  # It does something else to its input, and may raise anything.
        return type(module).forward(_on_formulas(module), _Formula())
    return None


def _activation_of(module: nn.Module) -> str | None:
    if module.state_dict():
        return None
    x = torch.cat([torch.linspace(-8, 8, 65), torch.tensor([-1e4, 1e4])])
    own = module(x.clone())
    return next((name for name, known in ACTIVATIONS.items() if _same(own, known(x))), None)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=1e-6)
