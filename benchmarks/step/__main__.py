"""Measures the host's share of a step, in turns with the first release."""

import argparse
import asyncio
import itertools
import os
import subprocess
import sys
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.released import ROOT, released_tree
from rollout_client import AsyncRolloutClient

SAMPLES, TOKENS = 256, 150
MEMORY = "The prefix cache, bytes a token"

Measure = Callable[[], Awaitable[float]]


def save_model(folder: str) -> None:
    """One layer of width 16, and a token for each byte."""
    config = transformers.LlamaConfig.from_dict(
        {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        | {"num_attention_heads": 1, "max_position_embeddings": 16_384}
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


@asynccontextmanager
async def running(
    source: Path, *arguments: str, ready: bytes
) -> AsyncIterator[tuple[Process, str]]:
    """A Python process that ends with its input, and the line by which it says that it is ready."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *arguments,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=source,
        env=os.environ | {"PYTHONPATH": str(source)},
    )
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        while not (line := await process.stdout.readuntil()).startswith(ready):
            pass
        yield process, line.decode()
    finally:
        process.stdin.close()
        await process.communicate()


async def ask(probe: Process, measure: str) -> float:
    assert probe.stdin is not None
    assert probe.stdout is not None
    probe.stdin.write(f"{measure}\n".encode())
    return float(await probe.stdout.readuntil())


async def cpu_seconds(client: AsyncRolloutClient, server: psutil.Process, *, stream: bool) -> float:
    async def sample(index: int) -> int:
        prompt = [index, *range(31)]
        if stream:
            pieces = client.stream(prompt, max_tokens=TOKENS, ignore_eos=True)
            return sum([len(piece.token_ids) async for piece in pieces])
        (whole,) = await client.generate(prompt, max_tokens=TOKENS, ignore_eos=True)
        return len(whole.token_ids)

    before = sum(server.cpu_times()[:2])
    # They set out together, so that a faster server does not take more, smaller steps.
    await client.pause()
    counts = asyncio.gather(*map(sample, range(SAMPLES)))
    while (await client.info()).waiting_sequences < SAMPLES:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await client.resume()
    assert await counts == [TOKENS] * SAMPLES
    return sum(server.cpu_times()[:2]) - before


async def measures_of(source: Path, model: str, stack: AsyncExitStack) -> dict[str, Measure]:
    script = str(Path(__file__).with_name("probe.py"))
    probe, _ = await stack.enter_async_context(running(source, script, model, ready=b"Ready"))
    flags = "--exit-with-stdin", "--port=0", "--device=cpu", "--dtype=float32", "--threads=1"
    command = "-m", "rollout_grpc.serve", f"--model={model}", *flags
    server, line = await stack.enter_async_context(
        running(source, *command, ready=b"Listening on ")
    )
    client = await stack.enter_async_context(AsyncRolloutClient(line.split()[-1], timeout=600))
    through_grpc = partial(cpu_seconds, client, psutil.Process(server.pid))
    await through_grpc(stream=False)  # It warms up.
    step, cpu = f"A step of {SAMPLES} sequences", f"The server's CPU time for {SAMPLES} samples"
    return {
        MEMORY: partial(ask, probe, "memory"),
        "A commit's stall with a million cached tokens, ms": partial(ask, probe, "stall"),
        f"{step} at 1k of context, ms": partial(ask, probe, "1k"),
        f"{step} at 8k, ms": partial(ask, probe, "8k"),
        f"{step} at 1k, while 8,000 calls wait, ms": partial(ask, probe, "waiting"),
        f"{cpu}, s": partial(through_grpc, stream=False),
        f"{cpu}, streamed, s": partial(through_grpc, stream=True),
    }


async def compare(model: str, rounds: int) -> None:
    """The two take turns at each measure, since a shared machine's speed changes within seconds."""
    async with AsyncExitStack() as stack:
        both = [await measures_of(source, model, stack) for source in (released_tree(), ROOT)]
        values: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in both[0]}
        for number, name in itertools.product(range(rounds), values):
            for side in (1, 0) if number % 2 else (0, 1):
                if not (number and name == MEMORY):  # It needs an empty cache, and has no noise.
                    values[name][side].append(await both[side][name]())
    print("| Measure | First release | Now | Times less |\n|---|---|---|---|")
    for name, (then, now) in values.items():
        ratios = [a / b for a, b in zip(then, now, strict=True)]
        spread = f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"| {name} | {median(then):.3g} | {median(now):.3g} | {spread} |")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as model:
        save_model(model)
        asyncio.run(compare(model, rounds))


if __name__ == "__main__":
    main()
