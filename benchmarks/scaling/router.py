"""The most that one router passes on, when its replicas cost nothing."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass

import grpc

from benchmarks.scaling import replay
from benchmarks.scaling.rig import Server, Table, cpu_seconds, in_turns
from benchmarks.workloads import TOKEN_RANGE
from rollout_grpc.server.grpc.dispatch import SERVICE
from rollout_grpc.v1 import rollout_pb2 as pb

_CALLERS = 128
_GROUP = 8


@dataclass(frozen=True)
class _Case:
    prompt_tokens: int
    sampled_tokens: int
    calls: int
    stream: bool = False


_CASES = {
    "192 in, 56 out": _Case(192, 56, 8192),
    "1,024 in, 1,024 out": _Case(1024, 1024, 4096),
    "192 in, 256 out, streamed": _Case(192, 256, 256, stream=True),
}


def measure(model: str, rounds: int) -> str:
    table = Table("Tokens in a call")
    with (
        Server(model, "--replicas=2", module=replay.__name__) as server,
        asyncio.Runner() as runner,
    ):
        runner.run(_send(server.address, _requests(_Case(8, 8, _CALLERS), random.Random(0))))
        for number in range(rounds):
            for name, case in in_turns(_CASES.items(), number):
                requests = _requests(case, random.Random(f"{name} {number}"))
                with cpu_seconds({"router": [server.process]}) as used:
                    began = time.perf_counter()
                    messages = runner.run(_send(server.address, requests))
                    seconds = time.perf_counter() - began
                tokens = case.calls * case.sampled_tokens
                if messages != (tokens if case.stream else case.calls):
                    raise RuntimeError(f"{messages} messages came for {case}.")
                values = {
                    "Calls per second": case.calls / seconds,
                    "Tokens per second": tokens / seconds,
                    "Tokens per second of the router's CPU time": tokens / used["router"],
                }
                table.add(name, values)
    return str(table)


def _requests(case: _Case, rng: random.Random) -> list[bytes]:
    """Made beforehand, as the replies are left unread: the caller shares the router's cores."""
    sampling = pb.SamplingParams(max_tokens=case.sampled_tokens)
    groups = (
        pb.GenerateRequest(
            prompt_token_ids=rng.choices(TOKEN_RANGE, k=case.prompt_tokens),
            sampling=sampling,
            stream=case.stream,
        ).SerializeToString()
        for _ in range(case.calls // _GROUP)
    )
    return [request for group in groups for request in itertools.repeat(group, _GROUP)]


async def _send(address: str, requests: list[bytes]) -> int:
    """Returns how many messages came back."""
    unsent = iter(requests)
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        generate: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        generate = channel.unary_stream(f"/{SERVICE.full_name}/Generate")

        async def caller() -> int:
            return len([None for request in unsent async for _ in generate(request)])

        return sum(await asyncio.gather(*(caller() for _ in range(_CALLERS))))
