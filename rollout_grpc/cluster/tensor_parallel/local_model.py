"""A rank's shards as a narrower model of plain tensors, which the tuned CPU kernels can take.

transformers wraps each sharded module's forward pass, and holds its weights as DTensors. Here the
modules are copies with neither, and the exchanges between ranks are hooks. The weights are shared
with the original, which the updates go on using.
"""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import PreTrainedModel

from rollout_grpc.cluster.tensor_parallel.channel import Channel
from rollout_grpc.cluster.tensor_parallel.collectives import Collectives
from rollout_grpc.cluster.tensor_parallel.group import Membership
from rollout_grpc.cluster.tensor_parallel.layout import Layout
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.model.conventions import dtype_of
from rollout_grpc.ops.exchanges import Exchange, OutputSum
from rollout_grpc.runners.selection.parity import agree

_log = logging.getLogger(__name__)

# The styles of transformers' plans, by the exchange that they need.
_NONE = {"colwise", "unit_colwise", "local_params", "replicated_with_grad_allreduce"}
_GATHER = {"colwise_gather_output", "colwise_rep"}
_SUM = {"rowwise", "unit_rowwise"}
_SPLIT_AND_SUM = {"rowwise_split_input", "rowwise_rep"}
_EXPERTS = {"ep_dispatch_experts"}


def served_model(
    model: PreTrainedModel, options: EngineOptions, member: Membership, steps: Sequence[Channel]
) -> PreTrainedModel:
    """What a rank's runner calls. `steps` are its channels for the engine's thread."""
    if options.portable:
        return model
    return local_model(model, Collectives(member.folder, member.rank, member.size, steps))


def local_model(model: PreTrainedModel, ranks: Collectives) -> PreTrainedModel:
    """All ranks call it together. It gives `model` itself if the copy does not reproduce it."""
    local: PreTrainedModel = _copy(model, "", {**model.tp_plan, **model.ep_plan}, ranks)
    tokens = torch.arange(1, 9)[None]
    own = model(input_ids=tokens, use_cache=False).logits
    try:
        if agree(local(input_ids=tokens, use_cache=False).logits, own, dtype_of(model)):
            return local
    except Exception:  # A module may need its wrapper, and raise anything without it.
        _log.debug("A rank's own modules failed.", exc_info=True)
    _log.warning("The sharded layers do not work as plain ones, so they get no tuned kernels.")
    return model


def _copy(module: nn.Module, name: str, plan: Mapping[str, str], ranks: Collectives) -> Any:
    style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
    is_linear = type(module) is nn.Linear
    known = style in _NONE | _EXPERTS or (is_linear and style in _GATHER | _SUM | _SPLIT_AND_SUM)
    if "forward" in vars(module) and not known:
        return module  # The wrapper calls the original, and so its children.
    local: Any = copy.copy(module)
    vars(local).update({k: v.copy() for k, v in vars(module).items() if isinstance(v, dict)})
    for key, child in module._modules.items():
        local._modules[key] = child and _copy(child, f"{name}.{key}".lstrip("."), plan, ranks)
    if not known:
        return local
    vars(local).pop("forward", None)
    local._forward_pre_hooks.clear()  # They are for gradients.
    parameters: dict[str, Any] = module._parameters
    shards = {key: p for key, p in parameters.items() if isinstance(p, DTensor)}
    # `to_local` gives a view, which a commit's swap would not reach.
    local._parameters.update({key: shard._local_tensor for key, shard in shards.items()})
    if is_linear:
        local.out_features, local.in_features = local.weight.shape
    if shards and style:
        _add_exchanges(local, style, next(iter(shards.values())), ranks)
    return local


def _add_exchanges(module: Any, style: str, weight: DTensor, ranks: Collectives) -> None:
    if style in _GATHER:
        module.register_forward_hook(_GatherOutput(ranks, weight.shape[0]))
    elif style in _SUM | _SPLIT_AND_SUM:
        if style in _SPLIT_AND_SUM:
            module.register_forward_pre_hook(_SplitInput(weight))
        module.register_forward_hook(_Sum(ranks, module.bias))
        module.bias = None
    elif style in _EXPERTS:
        module.register_forward_pre_hook(_OwnExperts(weight))
        module.register_forward_hook(_Sum(ranks, None))


class _Sum(OutputSum):
    def __init__(self, ranks: Collectives, bias: torch.Tensor | None) -> None:
        self._ranks, self._bias = ranks, bias

    def of(self, part: torch.Tensor) -> torch.Tensor:
        total = self._ranks.sum(part)
        return total if self._bias is None else total.add_(self._bias)


class _GatherOutput(Exchange):
    def __init__(self, ranks: Collectives, outputs: int) -> None:
        self._ranks, self._outputs = ranks, outputs

    def __call__(self, module: nn.Module, inputs: object, part: torch.Tensor) -> torch.Tensor:
        if short := -(-self._outputs // self._ranks.size) - part.shape[-1]:
            part = functional.pad(part, (0, short))
        return self._ranks.gather(part)[..., : self._outputs].contiguous()


class _SplitInput(Exchange):
    def __init__(self, weight: DTensor) -> None:
        self._layout = Layout.of(weight)

    def __call__(self, module: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return self._layout.select(inputs[0], -1)


class _OwnExperts(Exchange):
    """As transformers' experts expect, another rank's has the number after this rank's last."""

    def __init__(self, weight: DTensor) -> None:
        (self._held,) = Layout.of(weight).stretches

    def __call__(
        self, module: nn.Module, inputs: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...]:
        (hidden, chosen, shares), held = inputs, self._held
        elsewhere = (chosen < held.start) | (chosen >= held.stop)
        own = (chosen - held.start).masked_fill(elsewhere, len(held))
        return hidden, own, shares.masked_fill(elsewhere, 0)
