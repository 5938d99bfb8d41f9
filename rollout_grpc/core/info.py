"""What a server says about itself."""

from dataclasses import dataclass

from rollout_grpc.core.weights import DType


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerInfo:
    model: str
    dtype: DType
    max_model_len: int
    vocab_size: int
    policy_version: int
    running_sequences: int
    waiting_sequences: int
    kv_cache_tokens: int
    kv_cache_tokens_used: int
