"""Sending weights to a server, and checking them there. Torch is imported only when they run."""

from rollout_client.weights.adapters import LoraWeights, why_not_adapter
from rollout_client.weights.cancellation import Cancellation, run_off_loop
from rollout_client.weights.options import PushOptions, VerifyOptions, WeightSource
from rollout_client.weights.push import push_weights
from rollout_client.weights.verify import verify_weights
from rollout_grpc.core.peft_folders import is_adapter_folder

__all__ = [
    "Cancellation",
    "LoraWeights",
    "PushOptions",
    "VerifyOptions",
    "WeightSource",
    "is_adapter_folder",
    "push_weights",
    "run_off_loop",
    "verify_weights",
    "why_not_adapter",
]
