"""What a server says about itself."""

from dataclasses import dataclass

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.pickling import loads_older_pickles
from rollout_grpc.core.weights import DType

FIRST_TOKEN_BOUNDS = tuple(2**power / 100 for power in range(15))
"""In seconds, the upper bounds of all but the last of `Counters.first_token_counts`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterInfo:
    name: str
    policy_version: int
    rank: int
    size_bytes: int


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class Counters:
    """Totals since the server started. A prompt counts once per sample, at its first result."""

    generated_tokens: int = 0
    scored_positions: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    finished_samples: int = 0
    preemptions: int = 0
    first_token_counts: tuple[int, ...] = (0,) * (len(FIRST_TOKEN_BOUNDS) + 1)
    first_token_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """Those of `drafted_tokens` that were then sampled, each of which saved its sample a step."""


@dataclass(frozen=True, slots=True, kw_only=True)
class UpdateTotals:
    """Totals over the committed updates, adapters included."""

    count: int = 0
    bytes_received: int = 0
    seconds: float = 0.0
    stall_seconds: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaInfo:
    """A replica is not `ready` while it starts or catches up."""

    index: int
    ready: bool
    host: str = ""
    process_id: int = 0
    restarts: int = 0
    policy_version: int = 0
    running_sequences: int = 0
    waiting_sequences: int = 0
    kv_cache_tokens: int = 0
    kv_cache_tokens_used: int = 0
    counters: Counters = Counters()


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerInfo:
    """With replicas, the load and the counters are their sums."""

    model: str
    dtype: DType
    max_model_len: int
    vocab_size: int
    policy_version: int
    running_sequences: int
    waiting_sequences: int
    kv_cache_tokens: int
    kv_cache_tokens_used: int
    instance_id: str = ""
    """Random, and new whenever the server starts."""
    runner: str = ""
    runner_reason: str = ""
    accepts_images: bool = False
    paused: bool = False
    sleep_level: SleepLevel = SleepLevel.AWAKE
    needs_weights: bool = False
    """It holds no usable weights, and serves again after a whole update."""
    adapters: tuple[AdapterInfo, ...] = ()
    counters: Counters = Counters()
    updates: UpdateTotals = UpdateTotals()
    replicas: tuple[ReplicaInfo, ...] = ()
