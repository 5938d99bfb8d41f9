"""Weight updates to a real server, against a gloo broadcast of the same tensors.

python -m benchmarks.weights [--model ID_OR_FOLDER] [--rounds N] [--ratios]
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from threading import Event

import torch
import torch.distributed as dist
import transformers

from benchmarks.models import take_a_step
from rollout_client import RolloutClient
from tests.support.servers import Server, running_server, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHANGED_SHARE = 0.01
LOAD_SAMPLES = 8

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Figures:
    """Each list has one value for each round. Times are in seconds."""

    model: str
    weight_bytes: int
    seconds: dict[str, list[float]]
    """By transport: "gloo", "shared memory" and "tcp", until the other side has everything."""
    loaded_seconds: list[float]
    """An update while the server samples. The next three lists describe the same updates."""
    stall_seconds: list[float]
    longest_gap_seconds: list[float]
    usual_gap_seconds: list[float]
    server_peak_bytes: int
    delta_share: list[float]
    """A bfloat16 delta's bytes over a full update's. Every one was verified by digest."""
    delta_seconds: list[float]
    full_bfloat16_seconds: list[float]

    @property
    def stall_share(self) -> list[float]:
        return [a / b for a, b in zip(self.stall_seconds, self.loaded_seconds, strict=True)]


def measure(model: str = MODEL, rounds: int = 5) -> Figures:
    tensors = _tensors(model)
    with _server(model, "float32") as (server, client):
        seconds = _race(client, tensors, rounds)
        loaded = [_update_under_load(client, tensors) for _ in range(rounds)]
        peak = peak_bytes(server.process.pid)
    total, stall, longest_gap, usual_gap = map(list, zip(*loaded, strict=True))
    delta_share, delta_seconds, full_seconds = _deltas(model, tensors, rounds)
    return Figures(
        model=model,
        weight_bytes=sum(tensor.nbytes for tensor in tensors.values()),
        seconds=seconds,
        loaded_seconds=total,
        stall_seconds=stall,
        longest_gap_seconds=longest_gap,
        usual_gap_seconds=usual_gap,
        server_peak_bytes=peak,
        delta_share=delta_share,
        delta_seconds=delta_seconds,
        full_bfloat16_seconds=full_seconds,
    )


def report(figures: Figures) -> str:
    """A Markdown table of medians, each with its lowest and highest value."""
    size = figures.weight_bytes / 1e6
    rows = _ratio_rows(figures.seconds, figures.weight_bytes) | {
        f"Update while {LOAD_SAMPLES} samples are generated": _ms(figures.loaded_seconds),
        "Generation's stall in it": (
            f"{_ms(figures.stall_seconds)}; {_spread(figures.stall_share, '% of the update', 100)}"
        ),
        "Longest wait for a token in it": _ms(figures.longest_gap_seconds),
        "Usual wait for a token before it": _ms(figures.usual_gap_seconds),
        "Server's peak memory": (
            f"{figures.server_peak_bytes / 1e6:.0f} MB, of which {2 * size:.0f} MB are weights"
        ),
        "Full bfloat16 update over TCP": _ms(figures.full_bfloat16_seconds),
        f"Delta with {CHANGED_SHARE:.0%} of its values changed": (
            f"{_ms(figures.delta_seconds)}; {_spread(figures.delta_share, '% of the bytes', 100)}; "
            "bit-identical"
        ),
    }
    return _table(rows)


def ratios(model: str, rounds: int) -> str:
    """Only the first rows of the report."""
    tensors = _tensors(model)
    with _server(model, "float32") as (_, client):
        seconds = _race(client, tensors, rounds)
    return _table(_ratio_rows(seconds, sum(tensor.nbytes for tensor in tensors.values())))


def _ratio_rows(seconds: dict[str, list[float]], size: int) -> dict[str, str]:
    def update(transport: str) -> str:
        speeds = [a / b for a, b in zip(seconds["gloo"], seconds[transport], strict=True)]
        return f"{_ms(seconds[transport])}; " + _spread(speeds, " times gloo's speed")

    return {
        f"gloo broadcast of {size / 1e6:.0f} MB": _ms(seconds["gloo"]),
        "Update through shared memory": update("shared memory"),
        "Update over TCP": update("tcp"),
    }


def _spread(values: list[float], unit: str, scale: float = 1) -> str:
    low, middle, high = (scale * pick(values) for pick in (min, statistics.median, max))
    return f"{middle:.3g}{unit} ({low:.3g} to {high:.3g})"


def _ms(values: list[float]) -> str:
    return _spread(values, " ms", 1000)


def _table(rows: dict[str, str]) -> str:
    lines = [f"| {name} | {value} |" for name, value in rows.items()]
    return "\n".join(["| Measure | Median (range) |", "|---|---|", *lines])


def _tensors(model: str) -> Tensors:
    trainer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    take_a_step(trainer)
    return {name: parameter.detach().clone() for name, parameter in trainer.named_parameters()}


def _race(client: RolloutClient, tensors: Tensors, rounds: int) -> dict[str, list[float]]:
    with _gloo(tensors) as broadcast:
        transports: dict[str, Callable[[], object]] = {
            "gloo": broadcast,
            "shared memory": lambda: client.push_weights(tensors, shared_memory=True),
            "tcp": lambda: client.push_weights(tensors, shared_memory=False),
        }
        seconds: dict[str, list[float]] = {transport: [] for transport in transports}
        for run in transports.values():
            run()  # Each receiver touches its memory for the first time.
        for _, (transport, run) in itertools.product(range(rounds), transports.items()):
            _change(tensors, 1e-4)
            seconds[transport].append(_timed(run))
            if transport != "gloo":
                client.verify_weights(tensors)
    return seconds


@contextlib.contextmanager
def _server(model: str, dtype: str) -> Iterator[tuple[Server, RolloutClient]]:
    threads = str(torch.get_num_threads())
    flags = ("--dtype", dtype, "--threads", threads)
    with (
        running_server(model, *flags, env={"OMP_NUM_THREADS": threads}) as server,
        RolloutClient(server.address) as client,
    ):
        yield server, client


def _timed(run: Callable[[], object]) -> float:
    time.sleep(0.2)  # OpenMP's threads go on spinning after the last operator.
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _change(tensors: Tensors, share: float) -> None:
    """Flips the lowest bit of that share of the values, at random places."""
    for tensor in tensors.values():
        bits = tensor.view(-1).view(torch.int16 if tensor.itemsize == 2 else torch.int32)
        places = torch.empty(0, dtype=torch.long)
        while missing := round(share * len(bits)) - len(places):
            places = torch.cat([places, torch.randint(len(bits), (missing,))]).unique()
        bits[places] ^= 1


def _update_under_load(client: RolloutClient, tensors: Tensors) -> tuple[float, ...]:
    arrivals: list[float] = []
    stop = Event()

    def sample() -> None:
        pieces = client.stream(list(range(10, 74)), n=LOAD_SAMPLES, ignore_eos=True)
        with contextlib.closing(pieces):
            for piece in itertools.takewhile(lambda _: not stop.is_set(), pieces):
                if piece.index == 0:
                    arrivals.append(time.perf_counter())

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            wait_until(lambda: len(arrivals) > 8 or sampling.done())
            before, start = len(arrivals), time.perf_counter()
            update = client.push_weights(tensors)
            seconds, after = time.perf_counter() - start, len(arrivals)
            wait_until(lambda: len(arrivals) > after or sampling.done())
        finally:
            stop.set()
        sampling.result()
    gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
    longest, usual = max(gaps[before - 1 :]), statistics.median(gaps[: before - 1])
    return seconds, update.stall_seconds, longest, usual


def _deltas(model: str, full: Tensors, rounds: int) -> tuple[list[float], ...]:
    tensors = {name: tensor.bfloat16() for name, tensor in full.items()}
    size = sum(tensor.nbytes for tensor in tensors.values())
    shares, delta_seconds, full_seconds = [], [], []
    with _server(model, "bfloat16") as (server, client), RolloutClient(server.address) as plain:

        def push_delta() -> None:
            shares.append(client.push_weights(tensors, shared_memory=False).bytes_received / size)

        client.push_weights(tensors, shared_memory=False)
        for _ in range(rounds):
            _change(tensors, CHANGED_SHARE)
            delta_seconds.append(_timed(push_delta))
            client.verify_weights(tensors)
            full_seconds.append(
                _timed(lambda: plain.push_weights(tensors, shared_memory=False, delta=False))
            )
    return shares, delta_seconds, full_seconds


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@contextlib.contextmanager
def _gloo(tensors: Tensors) -> Iterator[Callable[[], None]]:
    """Yields a function that broadcasts to a second process, and waits until it has all."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    shapes = [tuple(tensor.shape) for tensor in tensors.values()]
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "store").as_uri()
        context = multiprocessing.get_context("spawn")
        receiver = context.Process(target=_gloo_receiver, args=(meeting, shapes), daemon=True)
        receiver.start()
        _join_gloo(meeting, rank=0)
        try:
            yield lambda: _broadcast(list(tensors.values()))
        finally:
            receiver.kill()
            receiver.join()
            dist.destroy_process_group()


def _join_gloo(meeting: str, rank: int) -> None:
    dist.init_process_group("gloo", meeting, timedelta(minutes=10), world_size=2, rank=rank)


def _gloo_receiver(meeting: str, shapes: list[tuple[int, ...]]) -> None:
    tensors = [torch.zeros(shape) for shape in shapes]
    _join_gloo(meeting, rank=1)
    while True:
        _broadcast(tensors)


def _broadcast(tensors: list[torch.Tensor]) -> None:
    for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
        work.wait()
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ratios", action="store_true", help="only the speeds against gloo's")
    options = parser.parse_args()
    model, rounds = options.model, options.rounds
    print(ratios(model, rounds) if options.ratios else report(measure(model, rounds)))


if __name__ == "__main__":
    main()
