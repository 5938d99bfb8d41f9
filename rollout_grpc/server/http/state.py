"""What the routes work with."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from rollout_grpc.backend import Backend
from rollout_grpc.core.catalog import first_few, quoted
from rollout_grpc.core.chat import Conversation
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.server.folders import Roots
from rollout_grpc.server.http.admission import Admission
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.metrics import Metrics
from rollout_grpc.tokenization.token_text import TokenText


@dataclass(frozen=True)
class AppState:
    backend: Backend
    info: ServerInfo
    """As first seen, for what never changes. Asking again is a round trip to each replica."""
    token_text: TokenText
    metrics: Metrics
    roots: Roots
    aliases: tuple[str, ...] = ()
    """From --served-model-name."""
    since: int = field(default_factory=lambda: int(time.time()))
    entrance: asyncio.Lock = field(default_factory=asyncio.Lock)
    """While it is held, no HTTP request begins to sample."""

    @property
    def names(self) -> tuple[str, ...]:
        """Those under which the model is listed."""
        return self.aliases or (self.info.model,)

    def is_base(self, model: str) -> bool:
        return model.rstrip("/") in (name.rstrip("/") for name in (self.info.model, *self.aliases))

    def check_fits(self, field: str, characters: int) -> None:
        self.backend.codec.check_fits(field, characters, self.info.max_model_len)

    async def adapter_for(self, model: str | None, *, may_come: bool) -> str:
        """In vLLM's API, an adapter is a model. Empty for the served weights themselves."""
        if not model or self.is_base(model):
            return ""
        if may_come:
            return model
        loaded = [adapter.name for adapter in (await self.backend.info()).adapters]
        if model not in loaded:
            raise RequestError(
                f"The model {quoted(model)} does not exist. "
                f"Served: {first_few([*self.names, *loaded])}.",
                status=404,
                code="model_not_found",
                field="model",
            )
        return model


class StateProvider:
    """Has an `AppState` once the model is loaded."""

    def __init__(
        self, admission: Admission, metrics: Metrics, roots: Roots, aliases: Sequence[str]
    ) -> None:
        self.admission, self._metrics, self._roots = admission, metrics, roots
        self._aliases = tuple(dict.fromkeys(aliases))
        self._state: AppState | None = None

    async def get(self) -> AppState:
        if self._state is None:
            backend = self.admission.backend
            info, token_text = await backend.info(), TokenText(backend.codec.tokenizer)
            self._state = AppState(
                backend, info, token_text, self._metrics, self._roots, self._aliases
            )
        return self._state


async def _provide(request: Request) -> AppState:
    provider: StateProvider = request.app.state.provider
    return await provider.get()


State = Annotated[AppState, Depends(_provide)]


async def _episode(request: Request) -> Conversation | None:
    episode: Conversation | None = request.scope["episode"]
    return episode


Episode = Annotated[Conversation | None, Depends(_episode)]
"""The one whose base URL and key the request came with."""
