"""The results as Markdown tables, and as a chart."""

import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torch.backends.cpu import get_cpu_capability

from benchmarks.lineup import OURS, OUTSIDERS, Entry
from benchmarks.race import Results, Series

_PEERS = (*OUTSIDERS, "batching", "generate")
_COLOURS = ("C0", "0.2", "0.35", "0.5", "0.65", "0.8")


def tables(results: Results, entries: Mapping[str, Entry]) -> str:
    columns = [name for name in (OURS, *_PEERS, "ceiling") if name in entries]
    titles = [entries[name].title for name in columns]
    speeds = [
        [workload, *(spread(row[name].per_second) if name in row else "" for name in columns)]
        for workload, row in results.items()
    ]
    ratios = [
        [workload, *(_ratio(row[OURS], row[name]) if name in row else "" for name in columns[1:])]
        for workload, row in results.items()
        if row.keys() & columns[1:]
    ]
    engines = [name for name in columns if name != "ceiling"]
    memory = [
        [workload, *(_peak(row[name]) if name in row else "" for name in engines)]
        for workload, row in results.items()
    ]
    sections = {
        "Tokens per second": table(["Workload", *titles], speeds),
        "Our speed over theirs, round by round": table(["Workload", *titles[1:]], ratios),
        "Peak memory in GB": table(["Workload", *titles[: len(engines)]], memory),
        "Variants": table(
            ["Variant", "Tokens per second", "Over the default", "Same bits alone"],
            _variants(results, entries),
        ),
        "Largest logprob error": table(["Engine", "Error"], _errors(results, entries)),
        "Reusable prompt tokens that were reused": table(
            ["Engine", "Share"],
            (
                [entries[name].title, f"{min(series.reused):.1%}"]
                for row in results.values()
                for name, series in row.items()
                if series.reused
            ),
        ),
    }
    return "\n\n".join(f"{title}:\n\n{body}" for title, body in sections.items() if body)


def largest_error(results: Results, entries: Mapping[str, Entry]) -> float:
    ours = (s for row in results.values() for name, s in row.items() if entries[name].is_ours)
    return max(error for series in ours for error in series.logprob_errors)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    return f"{next(iter(names), platform.processor())} ({get_cpu_capability()})"


def spread(values: Sequence[float]) -> str:
    low, middle, high = (pick(values) for pick in (min, statistics.median, max))
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    extremes = f" ({low:.{digits}f} to {high:.{digits}f})" if values[1:] else ""
    return f"{middle:.{digits}f}{extremes}"


def chart(results: Results, entries: Mapping[str, Entry], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Only the chart needs it.

    shown = {workload: row for workload, row in results.items() if row.keys() & _PEERS}
    if not shown:
        return
    names = [name for name in (OURS, *_PEERS) if name in entries]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(names)
    for place, (name, colour) in enumerate(zip(names, _COLOURS, strict=False)):
        for column, row in enumerate(shown.values()):
            if name not in row:
                continue
            ratios = _ratios(row[name], row[OURS])
            middle = statistics.median(ratios)
            x = column + (place + 0.5) * width - 0.4
            axes.bar(x, middle, width, color=colour, label="" if column else entries[name].title)
            axes.vlines(x, min(ratios), max(ratios), color="black", linewidth=0.8)
            axes.text(x, max(ratios), f"{middle:.2f}", ha="center", va="bottom", fontsize=6)
    axes.set_xticks(range(len(shown)), list(shown))
    axes.set(title=title, ylabel="Speed, as a share of rollout-grpc's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=130)


def _variants(results: Results, entries: Mapping[str, Entry]) -> Iterable[list[str]]:
    for workload, row in results.items():
        default = row[OURS] if len(row) > 1 else results.get("group", row)[OURS]
        for name, series in row.items():
            if entries[name].is_ours and (series is not default or series.same_alone):
                same = series.same_alone
                yield [
                    workload if name == OURS else f"{workload}, {entries[name].title}",
                    spread(series.per_second),
                    "" if series is default else _ratio(series, default),
                    f"{sum(same)} of {len(same)}" if same else "",
                ]


def _errors(results: Results, entries: Mapping[str, Entry]) -> Iterable[list[str]]:
    for name, entry in entries.items():
        if errors := [
            e for row in results.values() if name in row for e in row[name].logprob_errors
        ]:
            yield [entry.title, f"{max(errors):.1e}"]


def _ratios(first: Series, second: Series) -> list[float]:
    return [a / b for a, b in zip(first.per_second, second.per_second, strict=True)]


def _ratio(first: Series, second: Series) -> str:
    return spread(_ratios(first, second))


def _peak(series: Series) -> str:
    return f"{max(series.peak_bytes) / 1e9:.2f}"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if lines[2:] else ""
