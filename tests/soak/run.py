"""Mixed load on a real server, while its senders are killed one after the other."""

import asyncio
import contextlib
import random
import signal
import statistics
import tempfile
import time
from dataclasses import dataclass

import psutil

from rollout_client import AsyncRolloutClient, RolloutClient
from rollout_grpc.speculation import history
from tests.soak import plan
from tests.soak.callers import Callers
from tests.soak.sender import COMMITTED, NOT_COMMITTED, UNKNOWN, running_sender
from tests.support.models import save_checkpoint
from tests.support.servers import running_server, wait_until
from tests.support.weights import rings_of, wait_for_turn


@dataclass(frozen=True)
class Load:
    seconds: float = 600
    callers: int = 256
    senders: int = 60
    updates_per_sender: int = 10
    pause_seconds: float = 8
    burst_seconds: float = 20
    growth_mb: float = 4
    least_preemptions: int = 1
    warm_up_samples: int = history.CAPACITY // history.OVERHEAD
    """They fill speculation's bounded history, whose growth would look like a leak."""


def soak(load):
    """Returns the figures, and what went wrong."""
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(
            save_checkpoint(plan.initial_model(), folder), "--kv-cache-tokens", "512"
        ) as server,
        RolloutClient(server.address, timeout=60) as client,
    ):
        client.push_weights(plan.adapter_of(0), adapter=plan.ADAPTER, policy_version=0)
        plan.verify(client)  # It also builds the seeded models, before there are threads.
        prompts = [divmod(number, 256) for number in range(load.warm_up_samples)]
        for start in range(0, len(prompts), 1000):
            client.generate_many(prompts[start : start + 1000], max_tokens=6, progress_bar=False)
        before, began = client.info().counters.preemptions, time.monotonic()
        callers, memory, committed = asyncio.run(_run(load, server, client))
        figures = {"seconds": round(time.monotonic() - began), **callers.counts}
        wait_until(lambda: (i := client.info()).running_sequences + i.waiting_sequences == 0)
        wait_until(lambda: not rings_of(server.process))
        info = client.info()
        preemptions = info.counters.preemptions - before
        faults = callers.faults + ["The server logged a traceback."] * (
            "Traceback" in server.output
        )

    quarter = len(memory) // 4
    early, late = (statistics.median(memory[i * quarter :][:quarter]) for i in (1, 3))
    figures |= {
        "largest gap to the oracle": f"{callers.worst_gap:.1e}",
        "preemptions": preemptions,
        "updates": info.updates.count - 1,
        "senders killed": load.senders,
        "of them, after their commit": committed,
        "server's MB in the second quarter": round(early, 1),
        "server's MB in the last quarter": round(late, 1),
    }
    for holds, fault in [
        (figures["updates"] == load.senders * load.updates_per_sender + committed, "Lost updates."),
        (info.kv_cache_tokens_used == 0, "Cache is held with no call open."),
        (late - early <= load.growth_mb, f"Memory grew by {late - early:.1f} MB."),
        (preemptions >= load.least_preemptions, "The cache was never full."),
        (callers.counts["logprobs right"], "No logprob was checked."),
    ]:
        faults += [] if holds else [fault]
    return figures, faults


async def _run(load, server, client):
    stop, memory = asyncio.Event(), []

    async def watch_memory():
        while not stop.is_set():
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
            await asyncio.sleep(load.seconds / 200)

    async with AsyncRolloutClient(server.address, timeout=120) as shared:
        callers = Callers(shared, load.pause_seconds, load.burst_seconds)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch_memory())
            for index in range(load.callers):
                tasks.create_task(callers.run(index, stop))
            committed = await asyncio.to_thread(_send, load, server, client, callers.versions)
            stop.set()
    return callers, memory, committed


def _send(load, server, client, versions):
    """Returns how many of the updates in which a sender died were committed all the same."""
    committed, began = 0, time.monotonic()
    for sender in range(load.senders):
        first = plan.first_version(sender)
        fatal = first + load.updates_per_sender
        if plan.path_of(first) != "adapter":
            versions += range(first, fatal + 1)
        left = began + load.seconds * (sender + 1) / load.senders - time.monotonic()
        flags = ["--updates", fatal - first, "--interval", max(0, left) / (fatal - first)]
        told = _run_until_killed(server.address, sender, flags, load.seconds + 120)
        wait_for_turn(client)
        served = plan.verify(client)[plan.ADAPTER if plan.path_of(first) == "adapter" else ""]
        assert served in (fatal - 1, fatal)
        assert told in (UNKNOWN, COMMITTED if served == fatal else NOT_COMMITTED)
        committed += served == fatal
    return committed


def _run_until_killed(address, sender, flags, seconds):
    """Of two ranks one is killed. Returns what the other was told."""
    with contextlib.ExitStack() as stack:
        survivor = None
        if plan.path_of(plan.first_version(sender)) in plan.PATHS_OF_TWO:
            rank = random.Random(sender).randrange(2)
            flags = [*flags, "--meeting", stack.enter_context(tempfile.TemporaryDirectory())]
            other = running_sender(address, sender, *flags, "--rank", 1 - rank, "--survives")
            survivor, flags = stack.enter_context(other), [*flags, "--rank", rank]
        victim = stack.enter_context(running_sender(address, sender, *flags))
        assert victim.wait(seconds) == -signal.SIGKILL, "A sender failed."
        return survivor.wait(seconds) if survivor else UNKNOWN
