"""This project: a server process, called through gRPC with one call per sample."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.contenders.base import Contender, Setup
from benchmarks.models import random_adapter
from benchmarks.released import released_tree
from benchmarks.workloads import SCHEMA, SCORE_K, SCORE_START, TRUNCATION, Completion, Job, Tokens
from rollout_client import AsyncRolloutClient, LoraWeights

CACHE_TOKENS = 16_384
_GROUP_SIZE = 8


def start_server(
    setup: Setup, *flags: str, source: Path | None = None
) -> tuple[subprocess.Popen[str], str]:
    """Its process, which ends when its input is closed, and its address."""
    options = {
        "model": setup.model,
        "device": setup.device,
        "threads": setup.threads,
        "dtype": "float32",
        "kv-cache-tokens": CACHE_TOKENS,
        "port": 0,
    }
    command = [sys.executable, "-m", "rollout_grpc.serve", "--exit-with-stdin"]
    command += [*(f"--{name}={value}" for name, value in options.items()), *flags]
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=source
    )
    assert server.stdout is not None
    line = next(line for line in server.stdout if line.startswith("Listening on "))
    return server, line.split()[-1]


class Rollout(Contender):
    source: Path | None = None
    """The folder that the server is imported from."""
    adapters = 0
    """How many take turns, a group of samples each."""
    under_schema = False

    def __init__(self, setup: Setup, *flags: str) -> None:
        self._server, address = start_server(setup, *flags, source=self.source)
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._client = AsyncRolloutClient(address, timeout=1800)

    def process_id(self) -> int:
        return self._server.pid

    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        if job.first_seed is not None:
            self._loop.run_until_complete(self._empty_cache())
        extras: Any = TRUNCATION | {"top_logprobs": 8, "return_sampling_mask": True}

        async def one(index: int, prompt: Tokens) -> Completion:
            seed = index + (job.first_seed or 0)
            adapter = seed // _GROUP_SIZE % self.adapters if self.adapters else None
            through: Any = {} if adapter is None else {"adapter": f"random-{adapter}"}
            through |= {"json_schema": SCHEMA} if self.under_schema else {}
            (sample,) = await self._client.generate(
                prompt,
                max_tokens=job.lengths[index],
                seed=seed,
                ignore_eos=True,
                **through,
                **extras if job.truncated else {},
            )
            masks = list(map(list, sample.sampling_masks))
            drawn = list(sample.token_ids), list(sample.logprobs)
            cached = sample.cached_prompt_tokens
            return Completion(prompt, *drawn, masks, adapter, cached, self.under_schema)

        return self._loop.run_until_complete(asyncio.gather(*(one(*p) for p in enumerate(prompts))))

    async def _empty_cache(self) -> None:
        await self._client.sleep()
        await self._client.wake()

    def score(self, sequences: list[Tokens]) -> list[Completion]:
        async def one(tokens: Tokens) -> Completion:
            scores = await self._client.score_top_k(tokens, k=SCORE_K, start=SCORE_START)
            logprobs = [position.logprob for position in scores.positions]
            return Completion(tokens[:SCORE_START], tokens[SCORE_START:], logprobs)

        return self._loop.run_until_complete(asyncio.gather(*map(one, sequences)))


class WithAdapters(Rollout):
    def __init__(self, setup: Setup, count: str) -> None:
        super().__init__(setup)
        self.adapters = int(count)
        for seed in range(self.adapters):
            factors = random_adapter(setup.model, seed).factors
            tensors = [(f"{name}.lora_A.weight", f.a) for name, f in factors.items()]
            tensors += [(f"{name}.lora_B.weight", f.b) for name, f in factors.items()]
            source = LoraWeights(tensors, {name: f.scale for name, f in factors.items()})
            self._loop.run_until_complete(
                self._client.push_weights(source, adapter=f"random-{seed}")
            )


class UnderSchema(Rollout):
    under_schema = True


class WithoutCompiler(Rollout):
    def __init__(self, setup: Setup) -> None:
        os.environ["CC"] = "false"
        super().__init__(setup)


class Released(Rollout):
    def __init__(self, setup: Setup) -> None:
        self.source = released_tree()
        super().__init__(setup)
