"""One model on two one-thread ranks, against the same model in one process."""

import asyncio
import contextlib
import random
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.scaling.rig import Sampler, Server, Table, in_turns
from benchmarks.workloads import WORKLOADS, warm_up
from rollout_client import RolloutClient

_ONE, _TWO = "One process, 2 threads", "Two ranks, 1 thread each"
_FLAGS = {_ONE: ("--threads=2",), _TWO: ("--tensor-parallel=2",)}


def measure(folder: Path, rounds: int) -> str:
    # SmolLM2's three key-value heads do not divide by two.
    config = LlamaConfig(vocab_size=32_000, max_position_embeddings=2048, tie_word_embeddings=False)
    config.update({"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8})
    config.update({"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64})
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder / "even")
    table = Table(f"{4 * model.num_parameters() / 1e6:.0f} MB of weights")
    with contextlib.ExitStack() as stack:
        runner, rigs = stack.enter_context(asyncio.Runner()), {}
        for name, flags in _FLAGS.items():
            server = stack.enter_context(Server(str(folder / "even"), *flags))
            sampler = stack.enter_context(contextlib.closing(Sampler(runner, [server])))
            sampler.run(warm_up(random.Random(0), 4))
            with RolloutClient(server.address) as client:
                for _ in range(2):  # Then neither copy of the weights is the checkpoint's file.
                    client.push_weights(model, shared_memory=False, delta=False)
            rigs[name] = server.process, sampler
        for number in range(rounds):
            job = WORKLOADS["group"](random.Random(number))
            turns = in_turns(rigs.items(), number)
            speeds = {name: job.units / sampler.run(job)[0] for name, (_, sampler) in turns}
            for name, (process, _) in rigs.items():
                largest = max(p.memory_info().rss for p in (process, *process.children()))
                figures = {
                    "Tokens per second": speeds[name],
                    "Over one process": speeds[name] / speeds[_ONE],
                    "Largest process in GB": largest / 1e9,
                }
                table.add(name, figures)
    return str(table)
