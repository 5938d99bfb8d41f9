"""Logs prompts, for an operator who asks for that."""

from __future__ import annotations

import json
import logging
from collections.abc import AsyncGenerator
from typing import Any

from rollout_grpc.backend import Backend
from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.core.scoring import ScoreRequest, Scores

_log = logging.getLogger(__name__)


class PromptLog:
    """Stands for the backend. A prompt is written as JSON, so that it cannot forge a line."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        chat = [{"role": message.role, "content": message.content} for message in request.messages]
        self._write("Generate", request, request.prompt or chat or request.prompt_token_ids)
        return self._backend.generate(request)

    def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        self._write("Score", request, request.token_ids)
        return self._backend.score(request)

    def _write(self, kind: str, request: GenerateRequest | ScoreRequest, prompt: object) -> None:
        _log.info("%s %s", kind, json.dumps({"request_id": request.request_id, "prompt": prompt}))
