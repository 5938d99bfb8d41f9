"""Figures are written down as they come, so that a run that is cut short keeps them."""

import json
from dataclasses import dataclass
from pathlib import Path

OURS = "rollout-grpc, tokens/s"
DECODE = "With the prompts cached, tokens/s"
LIMIT = "The bandwidth limit, tokens/s"
STEP = "A decode step, ms"
KERNELS = "Its kernels, ms"
GENERATE = "generate, tokens/s"
BATCHING = "Continuous batching, tokens/s"
VLLM = "vLLM, tokens/s"

_RATIOS = {
    "Cached, over the limit": (DECODE, LIMIT),
    "A step over its kernels": (STEP, KERNELS),
    "Over generate": (OURS, GENERATE),
    "Over continuous batching": (OURS, BATCHING),
    "Over vLLM": (OURS, VLLM),
}


@dataclass(frozen=True)
class Record:
    path: Path
    shape: str

    def __call__(self, figure: str, context: int, value: float, note: str = "") -> None:
        case = f"{self.shape} at {context:,}"
        print(f"{case}: {figure}: {_cell(value, note)}")
        with self.path.open("a") as file:
            print(json.dumps([figure, case, value, note]), file=file)


def table(path: Path) -> str:
    rows: dict[str, dict[str, tuple[float, str]]] = {}
    for figure, case, value, note in map(json.loads, path.read_text().splitlines()):
        rows.setdefault(figure, {})[case] = value, note
    for title, (top, bottom) in _RATIOS.items():
        for case in rows.get(top, {}).keys() & rows.get(bottom, {}).keys():
            rows.setdefault(title, {})[case] = rows[top][case][0] / rows[bottom][case][0], ""
    cases = list(dict.fromkeys(case for row in rows.values() for case in row))
    lines = [["", *cases], ["---"] * (1 + len(cases))]
    for figure, row in rows.items():
        lines.append([figure, *(_cell(*row[case]) if case in row else "" for case in cases)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: float, note: str) -> str:
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number} ({note})" if note else number
