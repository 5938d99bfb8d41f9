"""What the operator chooses about an engine."""

from dataclasses import dataclass

from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.weights import DType

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOptions:
    """`None` lets the engine choose from the model and the machine."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    chat_template: str | None = None
    """The text of one that replaces the checkpoint's."""
    dtype: DType | None = None
    device: str | None = None
    threads: int | None = None
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    """The share of a GPU for the weights, a step's activations and the cache together."""
    max_sequences: int = 256
    """The most sequences that run at once."""
    max_step_tokens: int | None = None
    """The most tokens in one forward pass. Longer prompts are prefilled in chunks."""
    portable: bool = False
    """Use torch's public operators alone."""
    deterministic: bool = False
    """A sequence's results are the same bits whatever else is in the batch."""
    runner: str | None = None
    """Either "flat" or "native"."""
    speculation: str = "on"
    """Or "off"."""
    trust_remote_code: bool = False
    max_queued_sequences: int = 8192
    """Running ones included. While there are so many, further requests are refused."""
    in_place_updates: bool = False
    """Write updates straight into the model, with no second copy and no way back."""

    def __post_init__(self) -> None:
        if self.gpu_memory_utilization and self.kv_cache_tokens:
            raise StartupError(
                "--gpu-memory-utilization and --kv-cache-tokens both set the size of the cache. "
                "Leave one out."
            )
