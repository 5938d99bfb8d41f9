"""The real router over real actors, whose engines hand out tokens that cost nothing."""

import asyncio
import sys
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Any

import uvloop

from rollout_grpc import serve
from rollout_grpc.cluster.launch import launch_replicas
from rollout_grpc.core.generation import FinishReason, GenerateRequest, Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.weights import DType
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.server import process

_INFO = ServerInfo(
    model="replay",
    dtype=DType.FLOAT32,
    max_model_len=1 << 20,
    vocab_size=1 << 16,
    policy_version=0,
    running_sequences=0,
    waiting_sequences=0,
    kv_cache_tokens=1,
    kv_cache_tokens_used=0,
)


class Replay:
    """As much of a `LocalBackend` as sampling needs."""

    description = "no model"

    def __init__(self, options: EngineOptions, **_: Any) -> None:
        pass

    async def info(self) -> ServerInfo:
        return _INFO

    async def failure(self) -> None:
        await asyncio.Event().wait()

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        length = request.sampling.max_tokens or 1
        size = 1 if request.stream else length
        for sent in range(size, length + 1, size):
            await asyncio.sleep(0)  # Samples advance together, as in an engine's step.
            piece = Sample(
                token_ids=tuple(range(1000, 1000 + size)),
                logprobs=(-1.5,) * size,
                policy_versions=(0,) * size,
                text="word" * size,
            )
            yield piece if sent < length else replace(piece, finish_reason=FinishReason.LENGTH)


def main() -> None:
    arguments = serve.parse_arguments(sys.argv[1:])
    options = serve.engine_options(arguments), serve.scale_options(arguments)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        load = partial(launch_replicas, Replay, *options, process.say, runner.get_loop())
        runner.run(process.run(serve.process_options(arguments), load))


if __name__ == "__main__":
    main()
