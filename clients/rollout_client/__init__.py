"""The typed client of a rollout server. Importing it imports neither torch nor transformers."""

from rollout_client.async_client import AsyncRolloutClient
from rollout_client.batch import TokenBatch, to_batch
from rollout_client.calls import GenerateOptions, join_samples
from rollout_client.client import RolloutClient
from rollout_client.episodes import EpisodeOptions
from rollout_client.security import Tls
from rollout_client.weights.adapters import LoraWeights, why_not_adapter
from rollout_client.weights.options import LoadOptions, PushOptions, VerifyOptions, WeightSource
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.episodes import (
    Branch,
    BranchReason,
    Episode,
    EpisodeRecord,
    EpisodeRow,
    EpisodeTurn,
)
from rollout_grpc.core.errors import (
    ConflictError,
    CorruptUpdateError,
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    PermissionDeniedError,
    PreconditionError,
    RolloutError,
    ServerError,
    UnauthenticatedError,
    UnavailableError,
    WeightMismatchError,
)
from rollout_grpc.core.generation import ChatMessage, FinishReason, Sample, ToolCall, TopLogprobs
from rollout_grpc.core.info import AdapterInfo, Counters, ReplicaInfo, ServerInfo, UpdateTotals
from rollout_grpc.core.scoring import ScoredPosition, Scores
from rollout_grpc.core.weights import DType, InFlight, WeightUpdate

__all__ = [
    "AdapterInfo",
    "AsyncRolloutClient",
    "Branch",
    "BranchReason",
    "ChatMessage",
    "ConflictError",
    "CorruptUpdateError",
    "Counters",
    "DType",
    "DeadlineExceededError",
    "Episode",
    "EpisodeOptions",
    "EpisodeRecord",
    "EpisodeRow",
    "EpisodeTurn",
    "FinishReason",
    "GenerateOptions",
    "InFlight",
    "InvalidRequestError",
    "LoadOptions",
    "LoraWeights",
    "OverloadedError",
    "PermissionDeniedError",
    "PreconditionError",
    "PushOptions",
    "ReplicaInfo",
    "RolloutClient",
    "RolloutError",
    "Sample",
    "ScoredPosition",
    "Scores",
    "ServerError",
    "ServerInfo",
    "SleepLevel",
    "Tls",
    "TokenBatch",
    "ToolCall",
    "TopLogprobs",
    "UnauthenticatedError",
    "UnavailableError",
    "UpdateTotals",
    "VerifyOptions",
    "WeightMismatchError",
    "WeightSource",
    "WeightUpdate",
    "join_samples",
    "to_batch",
    "why_not_adapter",
]
