"""Keeps `--deterministic`'s promise for adapters, which the fused kernel does not take."""

from collections.abc import Sequence

import torch

from rollout_grpc.runners.interface import Context, Runner
from rollout_grpc.scheduling.plan import NO_SLOT, Span


class AdaptersApart:
    """Implements `Runner`. The base model's spans share a pass, and an adapter's tokens none."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.allocate, self.forget = runner.allocate, runner.forget
        self.summary, self.bytes_per_token = runner.summary, runner.bytes_per_token
        self.batch_invariant = runner.batch_invariant

    def forward(self, spans: Sequence[Span], contexts: Sequence[Context]) -> torch.Tensor:
        base = [index for index, context in enumerate(contexts) if not context.lora]
        logits: list[list[torch.Tensor]] = [[] for _ in spans]
        if base:
            together = self._runner.forward([spans[i] for i in base], [contexts[i] for i in base])
            for index, rows in zip(
                base, together.split([spans[i].logits for i in base]), strict=True
            ):
                logits[index].append(rows)
        # A span may read slots that another fills, so go by position, and with the writers first.
        tokens = sorted(
            (span.start + offset, slot == NO_SLOT, index)
            for index, span in enumerate(spans)
            for offset, slot in enumerate(span.writes)
            if contexts[index].lora
        )
        for position, _, index in tokens:
            logits[index].append(
                self._runner.forward([_one(spans[index], position)], [contexts[index]])
            )
        return torch.cat([rows for parts in logits for rows in parts])


def _one(span: Span, position: int) -> Span:
    at = slice(position - span.start, position - span.start + 1)
    logits = int(position >= len(span.slots) - span.logits)
    return Span(span.token_ids[at], position, span.slots[: position + 1], span.writes[at], logits)
