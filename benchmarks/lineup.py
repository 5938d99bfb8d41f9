"""Who takes part in which workload, and with which settings."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.models import SHAPES

OURS = "rollout"
_SAMPLING = ("group", "reason", "long", "turns", "single")
OUTSIDERS = {
    "vllm": ("vLLM", "vllm_peer:Vllm", (*_SAMPLING, "score")),
    "openvino": ("OpenVINO GenAI", "openvino_peer:OpenVino", _SAMPLING),
    "llama-cpp": ("llama.cpp", "llama_cpp_peer:LlamaCpp", _SAMPLING),
}
"""The peers that need an environment of their own."""
_OURS_ALONE = ("group-truncated", "group-x10")


@dataclass(frozen=True)
class Entry:
    title: str
    recipe: str
    """See `Worker`."""
    workloads: tuple[str, ...]
    python: str = sys.executable
    compiles: bool = False
    shape: str | None = None
    """It serves this one of `SHAPES`, and not the model that the others serve."""
    frozen: bool = False
    """Its float32 weights are bfloat16 values."""
    exact: bool = True
    """Its logprobs must be those of a float32 forward pass."""

    @property
    def is_ours(self) -> bool:
        return self.recipe.startswith("rollout:")


def lineup(device: str, pythons: Mapping[str, str]) -> dict[str, Entry]:
    """`pythons` has the interpreters of those `OUTSIDERS` that take part."""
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
        "no-speculation": Entry(
            "--speculation off", "rollout:Rollout --speculation=off", (*_SAMPLING, "score")
        ),
        "adapter": Entry("one adapter", "rollout:WithAdapters 1", ("group",)),
        "adapters": Entry("four adapters", "rollout:WithAdapters 4", ("group",)),
        "schema": Entry("under a JSON schema", "rollout:UnderSchema", ("group",)),
        "bfloat16": Entry(
            "bfloat16", "rollout:Rollout --dtype=bfloat16", ("group", "single"), exact=False
        ),
        "frozen": Entry(
            "frozen weights", "rollout:Rollout", ("group", "reason", "single"), frozen=True
        ),
    }
    for shape in SHAPES:
        entries[shape] = Entry(
            f"the {shape} shape", "rollout:Rollout", ("group", "turns"), shape=shape
        )
    for name, python in pythons.items():
        entries[name] = Entry(*OUTSIDERS[name], python, compiles=name == "vllm")
    if device == "cpu":
        entries["deterministic"] = Entry(
            "--deterministic", "rollout:Rollout --deterministic", ("group", "single")
        )
        entries["released"] = Entry("first release", "rollout:Released", (*_SAMPLING, "score"))
        entries["no-compiler"] = Entry("no compiler", "rollout:WithoutCompiler", ("group",))
    return entries
