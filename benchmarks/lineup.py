"""Who takes part in which workload, and with which settings."""

import sys
from dataclasses import dataclass

OURS = "rollout"
_SAMPLING = ("group", "long", "turns", "single")
_OURS_ALONE = ("group-truncated", "group-x10")


@dataclass(frozen=True)
class Entry:
    title: str
    recipe: str
    """See `Worker`."""
    workloads: tuple[str, ...]
    python: str = sys.executable
    compiles: bool = False

    @property
    def is_ours(self) -> bool:
        return self.recipe.startswith("rollout:")


def lineup(device: str, vllm_python: str | None) -> dict[str, Entry]:
    everything = (*_SAMPLING, "score", "group-large")
    batching = "32 256 8" if device == "cpu" else "256 8192 256"
    entries = {
        OURS: Entry("rollout-grpc", "rollout:Rollout", (*everything, *_OURS_ALONE)),
        "ceiling": Entry("matrix products alone", "ceiling:Ceiling", everything),
        "generate": Entry("generate", "transformers_peers:Generate", everything),
        "batching": Entry(
            "continuous batching", f"transformers_peers:ContinuousBatching {batching}", _SAMPLING
        ),
        "native": Entry("--runner native", "rollout:Rollout --runner=native", ("group",)),
    }
    if vllm_python:
        entries["vllm"] = Entry(
            "vLLM", "vllm_peer:Vllm", (*_SAMPLING, "score"), vllm_python, compiles=True
        )
    if device == "cpu":
        entries["deterministic"] = Entry(
            "--deterministic", "rollout:Rollout --deterministic", ("group", "single")
        )
        entries["released"] = Entry("first release", "rollout:Released", (*_SAMPLING, "score"))
        entries["no-compiler"] = Entry("no compiler", "rollout:WithoutCompiler", ("group",))
    return entries
