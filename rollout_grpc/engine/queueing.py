"""The bound on the work that a backend has taken on."""

import contextlib
from collections.abc import Iterator

from rollout_grpc.core.errors import OverloadedError
from rollout_grpc.core.generation import GenerateRequest
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.core.sizes import BYTES_PER_TOKEN, RequestSize, request_size

RETRY_SECONDS = 1.0
_TOKENS_PER_SEQUENCE = 4096


class QueueLimit:
    """Any request is let in while there is room at all, so small ones cannot crowd out a large one.

    It belongs to one event loop.
    """

    def __init__(self, max_sequences: int) -> None:
        self._max_sequences = max_sequences
        self._max_bytes = max(max_sequences, 4096) * _TOKENS_PER_SEQUENCE * BYTES_PER_TOKEN
        self._sequences = self._bytes = 0

    @contextlib.contextmanager
    def holding(self, request: GenerateRequest | ScoreRequest) -> Iterator[RequestSize]:
        if self._sequences >= self._max_sequences or self._bytes >= self._max_bytes:
            raise OverloadedError(
                f"The server is full: it holds {self._sequences:,} sequences with "
                f"{self._bytes / 1e6:,.0f} MB of prompts, and takes {self._max_sequences:,} or "
                f"{self._max_bytes / 1e6:,.0f} MB. Try again, or raise --max-queued-sequences.",
                RETRY_SECONDS,
            )
        size = request_size(request)
        self._sequences += size.sequences
        self._bytes += size.nbytes
        try:
            yield size
        finally:
            self._sequences -= size.sequences
            self._bytes -= size.nbytes
