"""Times an engine whose forward pass does nothing. It runs on whichever server it can import."""

import asyncio
import gc
import importlib.util
import random
import statistics
import sys
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from rollout_grpc.core.generation import GenerateRequest, SamplingParams
from rollout_grpc.core.weights import Batch, Chunk, DType, Manifest, TensorSpec
from rollout_grpc.engine.engine import Engine
from rollout_grpc.engine.options import EngineOptions

SEQUENCES = 256


class Probe:
    def __init__(self, model: str) -> None:
        released = importlib.util.find_spec("rollout_grpc.engine.local")
        module = importlib.import_module(
            released.name if released else "rollout_grpc.local_backend"
        )
        options = EngineOptions(
            model=model,
            device="cpu",
            dtype=DType.FLOAT32,
            threads=1,
            kv_cache_tokens=SEQUENCES * 8500,
            max_step_tokens=1 << 16,
            max_queued_sequences=1 << 14,
        )
        self._rows = 0
        self._decode_seconds: list[float] = []
        self._time_steps()
        self.backend = module.LocalBackend.start(options, lambda _: None)
        self._stub_forward_pass()
        gc.freeze()  # As a server does.

    async def run(self, sequences: int, context: int, tokens: int, **fields: Any) -> None:
        """Each sequence has a prompt of its own."""

        async def call() -> None:
            prompt = tuple(random.randbytes(context))
            params = SamplingParams(max_tokens=tokens, ignore_eos=True)
            request = GenerateRequest(prompt_token_ids=prompt, sampling=params, **fields)
            async for _ in self.backend.generate(request):
                pass

        await self.backend.pause(600)
        calls = asyncio.gather(*(call() for _ in range(sequences)))
        await self.until_queued(sequences)
        await self.backend.resume()
        await calls

    async def until_queued(self, sequences: int) -> None:
        while (await self.backend.info()).waiting_sequences < sequences:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def step_milliseconds(self, context: int) -> float:
        await self.backend.reset_prefix_cache()
        self._decode_seconds.clear()
        await self.run(SEQUENCES, context, 150)
        return 1000 * statistics.median(self._decode_seconds)

    async def step_milliseconds_while_calls_wait(self) -> float:
        waiting = asyncio.create_task(self.run(8000, 8, 1, min_policy_version=1 << 30))
        await self.until_queued(8000)
        await asyncio.sleep(0.1)
        milliseconds = await self.step_milliseconds(1024)
        await self.backend.abort(None)
        await waiting
        return milliseconds

    async def stall_milliseconds(self) -> float:
        await self.backend.reset_prefix_cache()
        await self.run(1000, 1000, 1)
        norm = TensorSpec("model.norm.weight", DType.FLOAT32, (16,))
        async with self.backend.weights.begin(Manifest(tensors=(norm,), partial=True)) as update:
            await update.write(Batch(chunks=(Chunk(0, 0, memoryview(bytes(64))),)))
            return float(1000 * (await update.commit()).stall_seconds)

    async def bytes_per_token(self) -> float:
        tracemalloc.start()
        await self.run(500, 100, 100)
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size / (500 * 199)

    def _stub_forward_pass(self) -> None:
        def forward(_: object, input_ids: Any, logits_to_keep: Any, **__: Any) -> Any:
            self._rows = input_ids.shape[1]
            return SimpleNamespace(logits=torch.zeros(1, len(logits_to_keep), 256))

        transformers.LlamaForCausalLM.forward = forward  # type: ignore[method-assign]

    def _time_steps(self) -> None:
        step = Engine.step

        def timed(engine: Engine) -> bool:
            self._rows, began = 0, time.thread_time()
            busy = step(engine)
            if self._rows == SEQUENCES:
                self._decode_seconds.append(time.thread_time() - began)
            return busy

        Engine.step = timed  # type: ignore[method-assign, assignment]


async def answer(probe: Probe) -> None:
    """Makes the measurement that each line of the input names, and prints its result."""
    measures: dict[str, Callable[[], Awaitable[float]]] = {
        "memory": probe.bytes_per_token,
        "stall": probe.stall_milliseconds,
        "1k": partial(probe.step_milliseconds, 1024),
        "8k": partial(probe.step_milliseconds, 8192),
        "waiting": probe.step_milliseconds_while_calls_wait,
    }
    print("Ready", flush=True)
    while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
        print(await measures[name](), flush=True)
    await probe.backend.close()


if __name__ == "__main__":
    asyncio.run(answer(Probe(sys.argv[1])))
