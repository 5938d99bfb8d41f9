"""TRL's synchronous distillation trainer, whose student samples on a rollout server."""

from dataclasses import dataclass

from trl.trainer.distillation_config import DistillationConfig as TrlConfig
from trl.trainer.distillation_trainer import DistillationTrainer as TrlTrainer

from rollout_client.trl.internals.sync_trainers import constructor
from rollout_client.trl.sync_config import SyncArguments
from rollout_client.trl.sync_trainer import SyncTrainer


@dataclass
class DistillationConfig(SyncArguments, TrlConfig):
    """`trl.DistillationConfig` with `transport`, `rollout_server` and their companions."""


class DistillationTrainer(SyncTrainer, TrlTrainer):
    """`trl.DistillationTrainer`, with the same arguments. The teacher runs in its process."""

    args: DistillationConfig
    _config_class = DistillationConfig
    __init__ = constructor(TrlTrainer.__init__)
