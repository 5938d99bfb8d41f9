"""Keeps `--deterministic`'s promise for adapters, which the fused kernel does not take."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from rollout_grpc.runners.interface import Context, Runner
from rollout_grpc.scheduling.plan import Span


class AdaptersApart:
    """Implements `Runner`. The base model's spans share a pass, and an adapter's tokens none."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.allocate, self.forget = runner.allocate, runner.forget
        self.capabilities = replace(runner.capabilities, adapters_batch_invariant=True)

    def forward(
        self,
        spans: Sequence[Span],
        contexts: Sequence[Context],
        future_tokens: torch.Tensor | None = None,
    ) -> torch.Tensor:
        forward = partial(self._runner.forward, future_tokens=future_tokens)
        base = [index for index, context in enumerate(contexts) if not context.lora]
        logits: list[list[torch.Tensor]] = [[] for _ in spans]
        if base:
            together = forward([spans[i] for i in base], [contexts[i] for i in base])
            for index, rows in zip(
                base, together.split([spans[i].logits for i in base]), strict=True
            ):
                logits[index].append(rows)
        # A span may read slots that another fills, so go by position, and with the writers first.
        tokens = [
            (token, index)
            for index, span in enumerate(spans)
            if contexts[index].lora
            for token in _single_tokens(span)
        ]
        for token, index in sorted(tokens, key=lambda pair: (pair[0].start, -pair[0].writes)):
            logits[index].append(forward([token], [contexts[index]]))
        return torch.cat([rows for parts in logits for rows in parts])


def _single_tokens(span: Span) -> Iterator[Span]:
    count, earlier = len(span.token_ids), len(span.slots) - len(span.token_ids)
    for at in range(count):
        slots = span.slots[earlier + at if at else 0 : earlier + at + 1]
        writes, logits = (int(count - at <= last) for last in (span.writes, span.logits))
        yield Span(span.row, span.start + at, span.token_ids[at : at + 1], slots, writes, logits)
