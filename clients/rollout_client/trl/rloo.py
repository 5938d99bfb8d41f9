"""TRL's RLOO trainer, with a rollout server as its generation engine."""

from dataclasses import dataclass

from trl.trainer.rloo_config import RLOOConfig as TrlConfig
from trl.trainer.rloo_trainer import RLOOTrainer as TrlTrainer

from rollout_client.trl.internals.sync_trainers import PolicyGradientBase, constructor
from rollout_client.trl.sync_config import SyncArguments
from rollout_client.trl.sync_trainer import SyncTrainer


@dataclass
class RLOOConfig(SyncArguments, TrlConfig):
    """`trl.RLOOConfig` with `transport`, `rollout_server` and their companions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_equal_samples()


class RLOOTrainer(PolicyGradientBase, SyncTrainer, TrlTrainer):
    """`trl.RLOOTrainer`, with the same arguments."""

    args: RLOOConfig
    _config_class = RLOOConfig
    __init__ = constructor(TrlTrainer.__init__)
