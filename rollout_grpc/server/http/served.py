"""What the routes work with."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from fastapi import Depends, Request

from rollout_grpc.core.catalog import first_few, quoted
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.server.http.failures import Refusal
from rollout_grpc.server.http.gate import Gate
from rollout_grpc.server.http.spelling import Speller
from rollout_grpc.server.metrics import Metrics

if TYPE_CHECKING:  # It imports torch, which waits until the server listens.
    from rollout_grpc.engine.backend import Backend


@dataclass(frozen=True)
class Served:
    backend: Backend
    facts: ServerInfo
    """As first seen, for what never changes. Asking again is a round trip to each replica."""
    speller: Speller
    metrics: Metrics
    adapter_root: Path | None
    since: int = field(default_factory=lambda: int(time.time()))

    def check_fits(self, field: str, characters: int) -> None:
        self.backend.codec.check_fits(field, characters, self.facts.max_model_len)

    async def adapter_for(self, model: str | None, *, may_come: bool) -> str:
        """In vLLM's API, an adapter is a model. Empty for the served weights themselves."""
        if not model or model.rstrip("/") == self.facts.model.rstrip("/"):
            return ""
        if may_come:
            return model
        loaded = [adapter.name for adapter in (await self.backend.info()).adapters]
        if model not in loaded:
            raise Refusal(
                f"The model {quoted(model)} does not exist. "
                f"Served: {first_few([self.facts.model, *loaded])}.",
                status=404,
                code="model_not_found",
                field="model",
            )
        return model


class Provider:
    """Has a `Served` once the gate has a backend."""

    def __init__(self, gate: Gate, metrics: Metrics, adapter_root: Path | None) -> None:
        self.gate, self._metrics, self._adapter_root = gate, metrics, adapter_root
        self._served: Served | None = None

    async def get(self) -> Served:
        if self._served is None:
            backend = self.gate.backend
            facts, speller = await backend.info(), Speller(backend.codec.tokenizer)
            self._served = Served(backend, facts, speller, self._metrics, self._adapter_root)
        return self._served


async def _provide(request: Request) -> Served:
    provider: Provider = request.app.state.provider
    return await provider.get()


Provided = Annotated[Served, Depends(_provide)]
