"""Only the matrix products that a job needs, each by the fastest matmul that is known."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.contenders.base import Contender, Setup
from benchmarks.contenders.transformers_peers import load
from benchmarks.workloads import SCORE_START, Completion, Job
from rollout_grpc.ops.cpu.build import KernelsUnavailableError, load_kernels
from rollout_grpc.ops.cpu.linear import kernel_linear
from rollout_grpc.ops.cpu.matmul import onednn_linear, torch_matmuls
from rollout_grpc.weights.store import WeightStore

Product = Callable[[torch.Tensor], torch.Tensor]
_PROBED_ROWS = (1, 4, 8, 16, 24, 32, 256)


def needed_rows(job: Job) -> list[tuple[int, int]]:
    """Per step, the rows through the layers and through the head. No prefix is computed twice."""
    steps = [(len(tokens) - 1, len(tokens) - SCORE_START) for tokens in job.to_score]
    for turn, given in enumerate(job.turns):
        if turn:
            steps.append((sum(len(tokens) + 1 for tokens in given), len(given)))
        else:
            prefixes = {hash(tuple(p[: n + 1])) for p in given for n in range(len(p))}
            steps.append((len(prefixes), len(set(map(tuple, given)))))
        live = [sum(length > step for length in job.lengths) for step in range(1, max(job.lengths))]
        steps += zip(live, live, strict=True)
    return steps


class Ceiling(Contender):
    def __init__(self, setup: Setup) -> None:
        self._device = torch.device(setup.device)
        # Projections of one input are joined into one product, and all lie in huge pages.
        joined = defaultdict(list)
        for name, module in load(setup).named_modules():
            if isinstance(module, torch.nn.Linear):
                for part, lead in (("k_", "q_"), ("v_", "q_"), ("up_", "gate_")):
                    name = name.replace(f".{part}proj", f".{lead}proj")
                joined[name].append(module.weight)
        holder = torch.nn.ParameterList(torch.cat(parts) for parts in joined.values())
        self._store = WeightStore(torch.nn.ModuleDict({"products": holder}))
        self._weights = [weight.detach() for weight in holder]
        self._routes = self._list_routes()
        self._best = {rows: self._fastest(rows) for rows in _PROBED_ROWS}
        self.note = ", ".join(f"{rows} rows: {name}" for rows, name in self._best.items())

    def run(self, job: Job) -> tuple[float, list[Completion]]:
        return sum(self._step(*rows) for rows in needed_rows(job)), []

    def _list_routes(self) -> dict[str, list[Product]]:
        if self._device.type != "cpu":
            return {"torch": [partial(torch.nn.functional.linear, weight=w) for w in self._weights]}
        plain: dict[str, Callable[..., torch.Tensor]] = dict(torch_matmuls(torch.float32))
        with contextlib.suppress(KernelsUnavailableError):
            plain["C kernels"] = partial(kernel_linear, load_kernels(torch.float32), torch.float32)
        matmuls: dict[str, list[Product]] = {
            name: [partial(matmul, weight=weight, bias=None) for weight in self._weights]
            for name, matmul in plain.items()
        }
        if "oneDNN" in matmuls:
            packed = [torch.ops.mkldnn._reorder_linear_weight(w, 32) for w in self._weights]
            matmuls["packed oneDNN"] = [partial(onednn_linear, weight=w, bias=None) for w in packed]
        return matmuls

    def _fastest(self, rows: int) -> str:
        times = [
            (self._step(rows, rows, name), name)
            for _ in range(6 if rows <= 32 else 3)
            for name in self._routes
        ]
        return min(times)[1]

    def _step(self, layer_rows: int, head_rows: int, matmul: str | None = None) -> float:
        calls = []
        inputs: dict[tuple[int, int], torch.Tensor] = {}
        for index, weight in enumerate(self._weights):
            rows = head_rows if weight is self._weights[-1] else layer_rows
            shape = rows, weight.shape[1]
            if shape not in inputs:
                inputs[shape] = torch.randn(shape, device=self._device)
            name = matmul or self._best[min(self._best, key=lambda probed: abs(probed - rows))]
            calls.append(partial(self._routes[name][index], inputs[shape]))
        began = time.perf_counter()
        for call in calls:
            out = call()
        out[0, 0].item()  # Waits for a GPU.
        return time.perf_counter() - began
