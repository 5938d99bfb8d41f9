"""Sending weights to a server, and checking them there. Torch is imported only when they run."""

from rollout_client.weights.cancellation import Cancellation, run_off_loop
from rollout_client.weights.options import PushOptions, WeightSource
from rollout_client.weights.push import push_weights
from rollout_client.weights.verify import verify_weights

__all__ = [
    "Cancellation",
    "PushOptions",
    "WeightSource",
    "push_weights",
    "run_off_loop",
    "verify_weights",
]
