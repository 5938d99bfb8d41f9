"""Measures the host's share of a step, in turns with the first release."""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.released import ROOT, released_tree
from rollout_client import AsyncRolloutClient

SAMPLES, TOKENS = 256, 150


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


def in_the_engine(source: Path, model: str) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name("probe.py")), model]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)})
    figures: dict[str, float] = json.loads(output)
    return figures


async def through_grpc(source: Path, model: str) -> dict[str, float]:
    command = [sys.executable, "-m", "rollout_grpc.serve", "--exit-with-stdin", f"--model={model}"]
    command += ["--port=0", "--device=cpu", "--dtype=float32", "--threads=1"]
    server = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=source
    )
    assert server.stdout is not None
    while not (line := await server.stdout.readuntil()).startswith(b"Listening on "):
        pass

    async def sample(client: AsyncRolloutClient, index: int, stream: bool) -> int:
        prompt = [index, *range(31)]
        if stream:
            pieces = client.stream(prompt, max_tokens=TOKENS, ignore_eos=True)
            return sum([len(piece.token_ids) async for piece in pieces])
        (whole,) = await client.generate(prompt, max_tokens=TOKENS, ignore_eos=True)
        return len(whole.token_ids)

    figures, process = {}, psutil.Process(server.pid)
    async with AsyncRolloutClient(line.split()[-1].decode(), timeout=600) as client:
        for stream in (False, False, True):  # The first one warms up.
            before = sum(process.cpu_times()[:2])
            # They set out together, so that a faster server does not take more, smaller steps.
            await client.pause()
            counts = asyncio.gather(*(sample(client, index, stream) for index in range(SAMPLES)))
            while (await client.info()).waiting_sequences < SAMPLES:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            await client.resume()
            assert await counts == [TOKENS] * SAMPLES
            name = f"The server's CPU time for {SAMPLES} samples{', streamed' * stream}, s"
            figures[name] = sum(process.cpu_times()[:2]) - before
    assert server.stdin is not None
    server.stdin.close()
    await server.communicate()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    sources = [released_tree(), ROOT]
    figures: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as model:
        save_model(model)
        for number in range(rounds):
            for source in sources[:: -1 if number % 2 else 1]:
                measured = in_the_engine(source, model) | asyncio.run(through_grpc(source, model))
                for name, value in measured.items():
                    figures[name][source].append(value)
    print("| Measure | First release | Now | Times less, in each round |\n|---|---|---|---|")
    for name, values in figures.items():
        then, now = (values[source] for source in sources)
        ratios = ", ".join(f"{a / b:.1f}" for a, b in zip(then, now, strict=True))
        print(
            f"| {name} | {statistics.median(then):.3g} | {statistics.median(now):.3g} | {ratios} |"
        )


if __name__ == "__main__":
    main()
