"""Two one-thread replicas, against one plain server and against two side by side."""

import asyncio
import contextlib
import random
from collections.abc import Sequence

from benchmarks.scaling.rig import Sampler, Server, Table, in_turns, suspended
from benchmarks.workloads import WORKLOADS, warm_up

DEFAULT_WORKLOADS = ("group", "long", "turns")
_ONE, _PAIR, _REPLICAS = "One server", "Two servers", "Two replicas"


def measure(model: str, workloads: Sequence[str], rounds: int) -> str:
    speeds, hits = Table("Tokens per second"), Table("Prefix hit rate in %")
    with contextlib.ExitStack() as stack:
        runner, servers = stack.enter_context(asyncio.Runner()), []
        for flags in ((), (), ("--replicas=2",)):
            servers.append(stack.enter_context(Server(model, *flags)))
            print(f"Started {servers[-1].address}")  # In turn: each times its kernels.
        samplers = {
            name: stack.enter_context(contextlib.closing(Sampler(runner, chosen)))
            for name, chosen in (
                (_ONE, servers[:1]),
                (_PAIR, servers[:2]),
                (_REPLICAS, servers[2:]),
            )
        }
        for sampler in samplers.values():
            sampler.run(warm_up(random.Random(0), 8))
        for number in range(rounds):
            for workload in workloads:
                speed, hit_rate = dict.fromkeys(samplers, 0.0), dict.fromkeys(samplers, 0.0)
                before = samplers[_REPLICAS].generated_tokens()
                for name in in_turns(samplers, number):
                    # Prompts of its own, since the pair's first server is also the single one.
                    job = WORKLOADS[workload](random.Random(f"{workload} {number} {name}"))
                    cached_before, all_before = samplers[name].prompt_tokens()
                    with suspended([] if name == _REPLICAS else [servers[2].process]):
                        speed[name] = job.units / samplers[name].run(job)[0]
                    cached, total = samplers[name].prompt_tokens()
                    hit_rate[name] = 100 * (cached - cached_before) / (total - all_before)
                after = samplers[_REPLICAS].generated_tokens()
                made = [now - then for now, then in zip(after, before, strict=True)]
                ratios = {
                    "Replicas over one": speed[_REPLICAS] / speed[_ONE],
                    "Replicas over two": speed[_REPLICAS] / speed[_PAIR],
                }
                speeds.add(workload, speed | ratios)
                hits.add(
                    workload, hit_rate | {"Busier replica's share": 100 * max(made) / sum(made)}
                )
    return f"{speeds}\n\n{hits}"
