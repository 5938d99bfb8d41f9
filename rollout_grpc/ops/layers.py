"""Recognises attention and whole decoder layers, by watching one forward pass.

Only ways to view a tensor may come between their parts. So a clamp or a scale rules a layer out,
even if it would have no effect on the tokens that are tried, or with today's weights.
"""

import inspect
import logging
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from rollout_grpc.ops.attention import AttentionOptions, ShapeRecorder
from rollout_grpc.ops.parts import ROTARY_FUNCTION, GatedMlp, RmsNorm

_log = logging.getLogger(__name__)

_ROWS = 3
_VIEWS = {"__get__", "__getitem__", "chunk", "contiguous", "reshape", "size", "split", "transpose"}
_VIEWS |= {"view", "view_as", "unsqueeze"}
_ATTEND = "attend"

Argument = int | str
"""A position or a keyword."""


class Projection(NamedTuple):
    """Some of a linear layer's outputs."""

    linear: nn.Linear
    start: int
    stop: int


class Rotary(NamedTuple):
    """Turns the first `2 * pairs` values of each head."""

    pairs: int
    adjacent: bool
    """A pair is `i` and `i + 1`, and not `i` and `i + pairs`."""
    width: int
    """Of the tables of cosines and sines."""
    second: int
    """Where in the tables the angles of the pairs' second members begin."""


@dataclass(frozen=True)
class SelfAttention:
    """Projections, norms of the queries and keys, a rotary embedding, attention, a projection."""

    projections: tuple[Projection, ...]
    """The query, key and value."""
    norms: tuple[nn.Module | None, ...]
    """Of the query and the key."""
    rotary: Rotary | None
    heads: int
    options: AttentionOptions
    output: nn.Linear


class Block(NamedTuple):
    """`after(inner(before(x)))`, where `before` and `after` are norms."""

    inner: SelfAttention | GatedMlp
    before: nn.Module | None = None
    after: nn.Module | None = None


class Form(NamedTuple):
    """What a module computes, and how it is called."""

    module: nn.Module
    blocks: tuple[Block, ...]
    hidden: Argument = 0
    angles: Argument | None = None
    """The pair of cosines and sines."""


class Structure(NamedTuple):
    attention: list[Form]
    """Each returns its block's result, and `None`."""
    stacks: list[list[Form]]
    """Layers with nothing between them. Each adds its blocks' results to its input, in turn."""
    complete: bool
    """The model's other weights are those of embeddings, RMS norms and linear layers."""


def structure_of(
    model: PreTrainedModel, norms: Mapping[nn.Module, RmsNorm], mlps: Mapping[nn.Module, GatedMlp]
) -> Structure:
    """The model must use the flat runner's attention."""
    try:
        root = _Trace(norms).run(model)
    except Exception:  # A model that is called in a way it does not expect may raise anything.
        _log.debug("The model's layers could not be watched.", exc_info=True)
        return Structure([], [], False)
    calls = list(root.walk())
    counts = Counter(call.what for call in calls)
    once = [call for call in calls if counts[call.what] == 1]
    attention = {call.what: form for call in once if (form := _attention(call, norms))}
    layers = {c.what: form for c in once if (form := _layer(c, norms, mlps, attention))}
    stacks: list[list[Form]] = []
    for parent in calls:
        for earlier, call in zip([None, *parent.steps], parent.steps, strict=False):
            if form := layers.get(call.what):
                follows = earlier and earlier.what in layers
                if not (earlier and follows and earlier.result is call.arguments[form.hidden]):
                    stacks.append([])
                stacks[-1].append(form)
    inside = {module for layer in layers for module in layer.modules()}
    complete = bool(layers) and all(
        module in inside
        or module in norms
        or module is model.get_output_embeddings()
        or isinstance(module, nn.Embedding)
        for module in counts
        if isinstance(module, nn.Module) and list(module.parameters(recurse=False))
    )
    return Structure(list(attention.values()), stacks, complete)


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Argument, Any]:
    return dict([*enumerate(args), *kwargs.items()])


@dataclass(eq=False)
class _Call:
    what: Any
    """A module, or a function's name."""
    arguments: dict[Argument, Any]
    result: Any = None
    steps: list["_Call"] = field(default_factory=list)

    def walk(self) -> Iterator["_Call"]:
        yield self
        for step in self.steps:
            yield from step.walk()

    def work(self) -> list["_Call"]:
        """The steps that compute something."""
        idle = [s for s in self.steps if isinstance(s.what, nn.Dropout | nn.Identity)]
        return [step for step in self.steps if step.what not in _VIEWS and step not in idle]

    def where(self, wanted: Callable[[Any], bool]) -> Argument | None:
        return next((key for key, value in self.arguments.items() if wanted(value)), None)


class _Trace(TorchFunctionMode):
    """Linear layers, norms and attention give noise, so that equal values have one source."""

    def __init__(self, norms: Mapping[nn.Module, RmsNorm]) -> None:
        super().__init__()
        self._norms, self._open = norms, [_Call(None, {})]
        self._generator = torch.Generator().manual_seed(0)

    def run(self, model: PreTrainedModel) -> _Call:
        tokens = torch.arange(_ROWS, device=model.device)[None]
        attend = partial(self._watch, _ATTEND, lambda *a: self._noise(ShapeRecorder()(*a)))
        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
                if forward := self._with_watched_rotary(module):
                    module.forward = forward
                    hooks.callback(delattr, module, "forward")
            with self:
                model(input_ids=tokens, position_ids=tokens, use_cache=False, step_attention=attend)
        return self._open[0]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = _Call(getattr(function, "__name__", ""), arguments_of(args, kwargs or {}))
        call.result = function(*args, **kwargs or {})
        self._open[-1].steps.append(call)
        return call.result

    def _enter(self, what: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        call = _Call(what, arguments_of(args, kwargs))
        self._open[-1].steps.append(call)
        self._open.append(call)

    def _leave(self, what: Any, _: object, result: Any) -> Any:
        if type(what) is nn.Linear or what in self._norms:
            result = self._noise(result)
        self._open.pop().result = result
        return result

    def _watch(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._enter(name, args, kwargs | {"function": function})
        return self._leave(name, args, function(*args, **kwargs))

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self._generator).to(like)

    def _with_watched_rotary(self, module: nn.Module) -> Callable[..., Any] | None:
        """A copy of its forward pass, since other models in the process share the original."""
        own = inspect.unwrap(type(module).forward)
        if "forward" in vars(module) or not inspect.isfunction(own):
            return None
        if ROTARY_FUNCTION not in own.__code__.co_names or ROTARY_FUNCTION not in own.__globals__:
            return None
        watched = partial(self._watch, ROTARY_FUNCTION, own.__globals__[ROTARY_FUNCTION])
        names = own.__globals__ | {ROTARY_FUNCTION: watched}
        return partial(
            FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__), module
        )


def _attention(call: _Call, norms: Mapping[nn.Module, RmsNorm]) -> Form | None:
    match call.work(), call.result:
        case [*steps, _Call("attend") as attend, _Call(output) as last], (result, None) if (
            type(output) is nn.Linear
            and _equal(result, last.result)
            and _equal(last.arguments.get(0), attend.result.reshape(1, _ROWS, -1))
        ):
            states, options = [attend.arguments[i] for i in range(3)], attend.arguments[3]
        case _:
            return None
    rotary = angles = None
    if turn := next((step for step in steps if step.what == ROTARY_FUNCTION), None):
        steps.remove(turn)
        tables = [id(turn.arguments.get(i)) for i in (2, 3)]
        angles = call.where(lambda pair: isinstance(pair, tuple) and [*map(id, pair)] == tables)
        rests = [_unturned(steps, turned) for turned in turn.result]
        if angles is None or not (rotary := _rotary(turn, rests, states[:2])):
            return None
        states[:2] = (_heads(turn.arguments[i], rests[i]) for i in (0, 1))

    found: list[nn.Module | None] = [None, None]
    for index in (0, 1):
        for step in [step for step in steps if step.what in norms and 0 in step.arguments]:
            if (source := _through_norm(step, states[index])) is not None:
                steps.remove(step)
                found[index], states[index] = step.what, source
                break
    if not steps or any(type(step.what) is not nn.Linear for step in steps):
        return None
    hidden = call.where(lambda x: all(x is step.arguments.get(0) for step in steps))
    projections = [part for state in states if (part := _projection(steps, state))]
    if hidden is None or len(projections) < 3 or states[1].shape != states[2].shape:
        return None
    if call.arguments[hidden].shape != result.shape:
        return None
    heads = states[0].shape[1]
    inner = SelfAttention(tuple(projections), tuple(found), rotary, heads, options, output)
    return Form(call.what, (Block(inner),), hidden, angles)


def _through_norm(norm: _Call, state: torch.Tensor) -> torch.Tensor | None:
    """The norm's input, if `state` is its result. Both are `[rows, heads, size]`."""
    pair = [norm.arguments[0], norm.result]
    layouts = [pair, [x.transpose(1, 2) for x in pair]] if norm.result.ndim == 4 else [pair]
    for source, result in layouts:
        if _equal(result.flatten(), state.flatten()):
            return source.reshape(state.shape)  # type: ignore[no-any-return]
    return None


def _projection(linears: list[_Call], state: torch.Tensor) -> Projection | None:
    wanted = state.reshape(1, _ROWS, -1)
    for call in linears:
        for start in range(0, call.result.shape[-1], state.shape[-1]):
            if _equal(call.result[..., start : (stop := start + wanted.shape[-1])], wanted):
                return Projection(call.what, start, stop)
    return None


def _unturned(steps: list[_Call], turned: torch.Tensor) -> list[torch.Tensor]:
    """The rest of each head, if a step joins it to the turned part. It takes that step."""
    for step in steps:
        if step.what == "cat" and len(pair := step.arguments.get(0, ())) == 2 and pair[0] is turned:
            steps.remove(step)
            return [pair[1]]
    return []


def _heads(start: torch.Tensor, rest: list[torch.Tensor]) -> torch.Tensor:
    """From parts of `[1, heads, rows, size]` to `[rows, heads, size]`."""
    return torch.cat([start, *rest], -1)[0].transpose(0, 1)


def _rotary(
    turn: _Call, rests: list[list[torch.Tensor]], states: list[torch.Tensor]
) -> Rotary | None:
    """The form of the function, if `states` are its results and then `rests`."""
    if set(turn.arguments) != {0, 1, 2, 3, "function"}:
        return None
    generator = torch.Generator().manual_seed(0)
    with suppress(Exception):  # One of another kind may raise anything on these.
        if len(rests) != 2 or not all(map(_equal, map(_heads, turn.result, rests), states)):
            return None
        inputs = [torch.randn(turn.arguments[i].shape, generator=generator) for i in range(4)]
        *heads, cos, sin = inputs
        own, width = turn.arguments["function"](*inputs), cos.shape[-1]
        if not cos.shape == sin.shape == (1, _ROWS, width):
            return None
        forms = [Rotary(width // 2, False, width, width // 2)]
        forms += [Rotary(n, side, width, 0) for n in (width // 2, width) for side in (False, True)]
        for form in (form for form in forms if 2 * form.pairs <= heads[0].shape[-1]):
            turned = (_turned(form, x, cos, sin) for x in heads)
            if all(map(partial(torch.allclose, atol=1e-5), turned, own)):
                return form
    return None


def _turned(form: Rotary, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    i = torch.arange(form.pairs)
    low, high = (2 * i, 2 * i + 1) if form.adjacent else (i, i + form.pairs)
    turned, j = x.clone(), i + form.second
    turned[..., low] = x[..., low] * cos[..., i] - x[..., high] * sin[..., i]
    turned[..., high] = x[..., high] * cos[..., j] + x[..., low] * sin[..., j]
    return turned


def _layer(
    call: _Call,
    norms: Mapping[nn.Module, RmsNorm],
    mlps: Mapping[nn.Module, GatedMlp],
    attention: Mapping[nn.Module, Form],
) -> Form | None:
    steps = call.work()
    if not any(step.what in attention for step in steps):
        return None
    hidden = call.where(lambda x: isinstance(x, torch.Tensor))
    if hidden is None:
        return None
    blocks, angles, stream = [], None, call.arguments[hidden]

    def through_norm(x: torch.Tensor) -> tuple[nn.Module | None, torch.Tensor]:
        if steps and steps[0].what in norms and steps[0].arguments.get(0) is x:
            return steps[0].what, steps.pop(0).result
        return None, x

    while steps:
        before, x = through_norm(stream)
        step = steps.pop(0) if steps else _Call(None, {})
        inner: SelfAttention | GatedMlp
        if (form := attention.get(step.what)) and step.arguments[form.hidden] is x:
            inner, x = form.blocks[0].inner, step.result[0]
            if form.angles is not None:
                key = call.where(partial(operator.is_, step.arguments[form.angles]))
                if key is None or angles not in (None, key):
                    return None
                angles = key
        elif step.what in mlps and step.arguments.get(0) is x:
            inner, x = mlps[step.what], step.result
        else:
            return None
        after, x = through_norm(x)
        if not steps or (add := steps.pop(0)).what != "add" or not _equal(add.result, stream + x):
            return None
        blocks.append(Block(inner, before, after))
        stream = add.result
    return Form(call.what, tuple(blocks), hidden, angles) if call.result is stream else None


def _equal(first: object, second: object) -> bool:
    tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
    return tensors and torch.equal(first, second)  # type: ignore[arg-type]
