"""TRL's trainers, sampling from a rollout server. Import these in place of TRL's own."""

from importlib.util import find_spec

if find_spec("trl") is None or find_spec("trl.trainer.async_grpo_trainer") is None:
    raise ImportError("This needs trl 1.20. Install it with: pip install 'rollout-grpc[trl]'")

from rollout_client.trl.async_grpo import AsyncGRPOTrainer
from rollout_client.trl.config import AsyncGRPOConfig
from rollout_client.trl.worker import AsyncRolloutWorker

__all__ = ["AsyncGRPOConfig", "AsyncGRPOTrainer", "AsyncRolloutWorker"]
