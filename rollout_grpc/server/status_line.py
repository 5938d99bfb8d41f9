"""One line every few seconds while the server has work."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time

from rollout_grpc.backend import Backend
from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.info import Counters, ServerInfo

_log = logging.getLogger(__name__)


class StatusLine:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._task: asyncio.Task[None] | None = None
        self.tokens_per_second = 0.0
        """Over the last interval."""

    def start(self, backend: Backend) -> None:
        self._task = asyncio.create_task(self._run(backend))

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self, backend: Backend) -> None:
        before, then = Counters(), time.monotonic()
        while True:
            await asyncio.sleep(self._seconds)
            with contextlib.suppress(RolloutError):  # Whoever owns the failure reports it.
                info, now = await backend.info(), time.monotonic()
                tokens = max(0, info.counters.generated_tokens - before.generated_tokens)
                self.tokens_per_second = tokens / (now - then)
                if info.counters != before or info.running_sequences or info.waiting_sequences:
                    _log.info("%s", describe(info, before, now - then))
                before, then = info.counters, now


def describe(info: ServerInfo, before: Counters, seconds: float) -> str:
    """The load now, and the work of the `seconds` since the counters stood at `before`."""

    def since(counter: str) -> int:
        return max(0, int(getattr(info.counters, counter) - getattr(before, counter)))

    parts = [
        f"{since('generated_tokens') / seconds:,.1f} tokens/s",
        f"{info.running_sequences:,} running",
        f"{info.waiting_sequences:,} waiting",
        f"cache {info.kv_cache_tokens_used / max(1, info.kv_cache_tokens):.1%}",
    ]
    if scored := since("scored_positions"):
        parts.append(f"{scored / seconds:,.1f} scored/s")
    if prompts := since("prompt_tokens"):
        parts.append(f"prefix hits {since('cached_prompt_tokens') / prompts:.0%}")
    if drafted := since("drafted_tokens"):
        parts.append(f"drafts accepted {since('accepted_tokens') / drafted:.0%}")
    if preemptions := since("preemptions"):
        parts.append(f"{preemptions:,} preempted")
    if info.replicas:
        ready = sum(replica.ready for replica in info.replicas)
        parts.append(f"{ready}/{len(info.replicas)} replicas")
    parts.append(f"version {info.policy_version}")
    states = {
        "paused": info.paused,
        "asleep": info.sleep_level,
        "needs weights": info.needs_weights,
    }
    return "Status: " + ", ".join([*parts, *(state for state, holds in states.items() if holds)])
