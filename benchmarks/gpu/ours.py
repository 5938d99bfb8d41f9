"""The checkpoint, the card's limit, and this project's figures."""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.profiler import DeviceType, profile
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.gpu.job import SHAPES, Job
from benchmarks.gpu.report import DECODE, KERNELS, LIMIT, OURS, STEP, Record
from benchmarks.workloads import Tokens
from rollout_client import AsyncRolloutClient
from rollout_grpc.core.generation import GenerateRequest, SamplingParams
from rollout_grpc.core.weights import DType
from rollout_grpc.engine.build import build_engine
from rollout_grpc.engine.options import EngineOptions

_UPDATES = 5


class _Discard:
    """Implements `Outbox`."""

    wants_more, full_since = False, None

    def deliver(self, output: object) -> None:
        if isinstance(output, Exception):
            sys.exit(f"A sample failed: {output}")


def prepare(job: Job, record: Record) -> None:
    """Saves the checkpoint, and finds the limit from the speed of a copy."""
    _random_model(job, job.device).save_pretrained(job.folder)
    source = torch.ones(1 << (22 if job.device == "cpu" else 30), device=job.device)
    target = torch.empty_like(source)
    seconds = min(_timed(job, lambda: target.copy_(source)) for _ in range(10))
    bandwidth = 2 * source.nbytes / seconds
    name = job.device if job.device == "cpu" else torch.cuda.get_device_name(job.device)
    print(f"{name} reads and writes {bandwidth / 1e9:,.0f} GB/s, under torch {torch.__version__}.")
    for context in job.contexts:
        record(LIMIT, context, job.sequences * job.own * bandwidth / job.bytes_read(context))


def serve(job: Job, record: Record) -> None:
    """Through gRPC, against a server process."""
    command = [sys.executable, "-m", "rollout_grpc.serve", "--exit-with-stdin", "--port=0"]
    command += [f"--{name}={value}" for name, value in _options(job).items()]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:
        assert server.stdin is not None
        assert server.stdout is not None
        for line in server.stdout:
            print(line, end="")
            if line.startswith("Listening on "):
                asyncio.run(_call(line.split()[-1], job, record))
                server.stdin.close()
    if server.returncode:
        sys.exit(f"The server exited with {server.returncode}.")


async def _call(address: str, job: Job, record: Record) -> None:
    async with AsyncRolloutClient(address, timeout=1800) as client:

        async def per_second(prompts: list[Tokens], tokens: int) -> float:
            began = time.perf_counter()
            calls = (
                client.generate(prompt, n=job.samples, max_tokens=tokens, ignore_eos=True)
                for prompt in prompts
            )
            done = sum(len(s.logprobs) for group in await asyncio.gather(*calls) for s in group)
            return done / (time.perf_counter() - began)

        await per_second(job.warm_up(), 8)
        for context in job.contexts:
            record(OURS, context, await per_second(job.prompts(context), job.own))
            # The prompts are cached by now.
            record(DECODE, context, await per_second(job.prompts(context), job.own))

        sizes = {name: p.shape for name, p in _random_model(job, "meta").named_parameters()}
        noise = torch.empty(max(s.numel() for s in sizes.values()), device=job.device)
        noise = noise.normal_(std=0.02).bfloat16()

        def weights() -> Iterator[tuple[str, torch.Tensor]]:
            """They lie on the device like a trainer's, but take the room of one tensor."""
            for name, size in sizes.items():
                yield name, noise[: size.numel()].view(size)

        seconds, stalls = [], []
        for _ in range(_UPDATES):
            began = time.perf_counter()
            update = await client.push_weights(weights())
            seconds.append(time.perf_counter() - began)
            stalls.append(update.stall_seconds)
        print(update)
        record("An update, ms", job.contexts[0], 1000 * statistics.median(seconds))
        record("Its stall, ms", job.contexts[0], 1000 * statistics.median(stalls))


@torch.no_grad()
def step(job: Job, record: Record) -> None:
    """A decode step near the end of the samples: by the clock, and by torch's profiler."""
    parts = build_engine(EngineOptions(**_options(job)), print)
    engine, count = parts.engine, job.own // 16
    params = SamplingParams(max_tokens=job.own // 2, ignore_eos=True)

    def steps() -> None:
        for _ in range(count):
            engine.step()

    for context in job.contexts:
        jobs = []
        for index, prompt in enumerate(job.prompts(context) * job.samples):
            tokens = (*prompt, *job.tokens(job.own // 2, index))
            request = GenerateRequest(prompt_token_ids=tokens, sampling=params)
            jobs += parts.admission.sample_jobs(request, _Discard())
        engine.submit(jobs)
        while engine.step() and not all(each.started for each in jobs):
            pass
        steps()
        record(STEP, context, 1000 * _timed(job, steps) / count)
        with profile() as profiler:
            _timed(job, steps)
        if len(engine.scheduler.running) < job.sequences:
            sys.exit("Some samples were not running, so these were no full steps.")
        events = profiler.key_averages()
        if job.device == "cpu":
            spent = {e.key: e.self_cpu_time_total for e in events}
        else:
            spent = {e.key: e.device_time_total for e in events if e.device_type == DeviceType.CUDA}
        record(KERNELS, context, sum(spent.values()) / 1000 / count)
        for name in sorted(spent, key=spent.__getitem__, reverse=True)[:8]:
            print(f"  {spent[name] / 1000 / count:8.3f} ms  {name[:100]}")
        engine.cancel(jobs)
        engine.reset_prefix_cache()


def _options(job: Job) -> dict[str, Any]:
    longest = max(job.contexts)
    return {
        "model": job.folder,
        "device": job.device,
        "dtype": DType.BFLOAT16,
        "max_model_len": longest,
        # Room for the job and little more, so that the rest of the card can stage an update.
        "kv_cache_tokens": job.cache_tokens(longest) + longest,
    }


def _random_model(job: Job, device: str) -> Any:
    config = Qwen3Config(**SHAPES[job.shape])
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _timed(job: Job, work: Callable[[], object]) -> float:
    wait = torch.get_device_module(job.device).synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began
