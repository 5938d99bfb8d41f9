"""Makes every rank run the step that rank 0's engine has planned."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec

import torch

from rollout_grpc.cluster.tensor_parallel.adapters import AdapterCutter
from rollout_grpc.cluster.tensor_parallel.channel import Channel
from rollout_grpc.cluster.tensor_parallel.group import Group
from rollout_grpc.core.errors import RolloutError
from rollout_grpc.model.lora import Lora
from rollout_grpc.runners.interface import Context, Runner
from rollout_grpc.scheduling.plan import Span
from rollout_grpc.weights.memory import empty_caches

P = ParamSpec("P")


class RankCall(NamedTuple):
    method: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    awaited: bool


class OutOfStep(BaseException):
    """Ends the engine. It would run a failed step again, but the ranks would no longer meet."""


@contextlib.contextmanager
def in_lockstep(group: Group) -> Iterator[None]:
    """For the engine's thread."""
    try:
        yield
    except RolloutError:  # A check's verdict, which every rank reaches at the same point.
        raise
    except Exception as error:
        with contextlib.suppress(TimeoutError):  # If a rank has died, that is the better reason.
            group.broken.result(timeout=0.1)
        raise OutOfStep(group.end(f"A step of the sharded model failed: {error!r}")) from error


def on_other_ranks(
    group: Group,
    method: "Callable[Concatenate[RankWorker, P], None]",
    *args: P.args,
    **kwargs: P.kwargs,
) -> None:
    """Calls a method of each `RankWorker`, and waits for all."""
    for channel in group.steps:
        channel.send(RankCall(method, args, kwargs, awaited=True))
    for channel in group.steps:
        channel.receive()


class Driver:
    """Implements `Runner` on rank 0, over its flat runner."""

    def __init__(self, runner: Runner, cutter: AdapterCutter, group: Group) -> None:
        self.capabilities = replace(
            runner.capabilities,
            summary=f"{group.membership.size} ranks; {runner.capabilities.summary}",
            takes_future_tokens=False,  # Only rank 0 samples.
            batch_invariant=False,
        )
        self._runner, self._cutter, self._group = runner, cutter, group
        self._numbers = itertools.count()
        self._adapters = weakref.WeakKeyDictionary[Lora, tuple[int, Lora]]()

    def allocate(self, slots: int, states: int = 0) -> None:
        self._runner.allocate(slots, states)
        with in_lockstep(self._group):
            on_other_ranks(self._group, RankWorker.allocate, slots)

    def forget(self) -> None:
        with in_lockstep(self._group):
            self._runner.forget()
            on_other_ranks(self._group, RankWorker.forget)

    def forward(
        self,
        spans: Sequence[Span],
        contexts: Sequence[Context],
        future_tokens: torch.Tensor | None = None,
    ) -> torch.Tensor:
        with in_lockstep(self._group):
            adapters = [self._share(c.lora) if c.lora else (None, None) for c in contexts]
            step = spans, [number for number, _ in adapters]
            # It needs no answer, since the ranks wait for each other at every layer.
            for channel in self._group.steps:
                channel.send(RankCall(RankWorker.forward, step, {}, awaited=False))
            own = [replace(c, lora=lora) for c, (_, lora) in zip(contexts, adapters, strict=True)]
            return self._runner.forward(spans, own)

    def _share(self, lora: Lora) -> tuple[int, Lora]:
        if lora not in self._adapters:
            number = next(self._numbers)
            portable = {n: f._replace(a=f.a.cpu(), b=f.b.cpu()) for n, f in lora.factors.items()}
            in_use = {number for number, _ in self._adapters.values()}
            on_other_ranks(self._group, RankWorker.add_adapter, number, Lora(portable), in_use)
            self._adapters[lora] = number, self._cutter.cut(lora)
        return self._adapters[lora]


class RankWorker:
    """The other end of `Driver`."""

    def __init__(self, runner: Runner, cutter: AdapterCutter, swap: Callable[[], None]) -> None:
        self._runner, self._cutter, self._swap = runner, cutter, swap
        self._adapters: dict[int | None, Lora] = {}

    def serve(self, steps: Channel) -> NoReturn:
        while True:
            call: RankCall = steps.receive()
            call.method(self, *call.args, **call.kwargs)
            if call.awaited:
                steps.send(None)

    def allocate(self, slots: int) -> None:
        self._runner.allocate(slots)
        empty_caches()  # Or a sleep would free the memory of rank 0's GPU alone.

    def forget(self) -> None:
        self._runner.forget()

    def swap(self) -> None:
        self._swap()

    def add_adapter(self, number: int, lora: Lora, in_use: set[int]) -> None:
        self._adapters = {n: kept for n, kept in self._adapters.items() if n in in_use}
        self._adapters[number] = self._cutter.cut(lora)

    def forward(self, spans: Sequence[Span], adapters: Sequence[int | None]) -> None:
        with contextlib.suppress(RolloutError):  # Rank 0 has raised it too.
            self._runner.forward(spans, [Context([], self._adapters.get(n)) for n in adapters])
