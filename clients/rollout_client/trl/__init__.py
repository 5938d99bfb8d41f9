"""TRL's trainers, sampling from a rollout server. Import these in place of TRL's own."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if find_spec("trl") is None or find_spec("trl.trainer.async_grpo_trainer") is None:
    raise ImportError("This needs trl 1.20. Install it with: pip install 'rollout-grpc[trl]'")

if TYPE_CHECKING:
    from rollout_client.trl.async_grpo import AsyncGRPOTrainer
    from rollout_client.trl.config import AsyncGRPOConfig, HarnessAsyncGRPOConfig
    from rollout_client.trl.distillation import AsyncDistillationTrainer
    from rollout_client.trl.distillation_config import AsyncDistillationConfig
    from rollout_client.trl.grpo import GRPOTrainer
    from rollout_client.trl.grpo_config import GRPOConfig
    from rollout_client.trl.harness import HarnessAsyncGRPOTrainer
    from rollout_client.trl.other_trainers import with_rollout_server
    from rollout_client.trl.rloo import RLOOConfig, RLOOTrainer
    from rollout_client.trl.sync_distillation import DistillationConfig, DistillationTrainer
    from rollout_client.trl.worker import AsyncRolloutWorker

__all__ = [
    "AsyncDistillationConfig",
    "AsyncDistillationTrainer",
    "AsyncGRPOConfig",
    "AsyncGRPOTrainer",
    "AsyncRolloutWorker",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "HarnessAsyncGRPOConfig",
    "HarnessAsyncGRPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "with_rollout_server",
]
if find_spec("openenv") is None:  # Or `import *` would fail.
    __all__.remove("HarnessAsyncGRPOTrainer")

# Each is imported on first use, because TRL warns whoever imports its experimental trainers.
_MODULES = {
    "AsyncDistillationConfig": "distillation_config",
    "AsyncDistillationTrainer": "distillation",
    "AsyncGRPOConfig": "config",
    "AsyncGRPOTrainer": "async_grpo",
    "AsyncRolloutWorker": "worker",
    "DistillationConfig": "sync_distillation",
    "DistillationTrainer": "sync_distillation",
    "GRPOConfig": "grpo_config",
    "GRPOTrainer": "grpo",
    "HarnessAsyncGRPOConfig": "config",
    "HarnessAsyncGRPOTrainer": "harness",
    "RLOOConfig": "rloo",
    "RLOOTrainer": "rloo",
    "with_rollout_server": "other_trainers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
