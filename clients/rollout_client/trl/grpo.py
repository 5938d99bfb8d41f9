"""TRL's synchronous GRPO trainer, with a rollout server as its generation engine."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from trl.trainer.grpo_trainer import GRPOTrainer as TrlTrainer

from rollout_client import GenerateOptions
from rollout_client.training.link import ServerLink
from rollout_client.trl.grpo_config import GRPOConfig
from rollout_client.trl.internals.sync_trainers import GrpoBase, constructor
from rollout_client.trl.sync_trainer import SyncTrainer


class GRPOTrainer(GrpoBase, SyncTrainer, TrlTrainer):
    """`trl.GRPOTrainer`, with the same arguments. It is GSPO too, as in TRL."""

    args: GRPOConfig
    rollout_func: Any
    _config_class = GRPOConfig
    __init__ = constructor(TrlTrainer.__init__)

    def _after_construction(self) -> None:
        super()._after_construction()
        if self.rollout_func and self._link:
            self.rollout_func = self._checked(self.rollout_func, self._link)

    def _sampling_options(self) -> GenerateOptions:
        """From the config as it is now, which a callback may have changed."""
        return self.args._sampling_options(self.eos_token_ids)

    def _checked(self, rollout_func: Callable[..., Any], link: ServerLink) -> Callable[..., Any]:
        @wraps(rollout_func)
        def checked(*args: Any) -> Any:
            calls = link.policy_calls
            output = rollout_func(*args)
            # The ranks wait for each other here, where no timeout cuts a long batch short.
            if any(link.ranks.gather(link.policy_calls != calls)):
                self._sampled_version = link.version
            elif link.ranks.is_main:
                link.warn_of_outside_samples("rollout_func")
            if self.args.vllm_importance_sampling_correction and output.get("logprobs", 0) is None:
                raise ValueError(
                    "rollout_func returned None as logprobs, and the loss needs them to correct "
                    "for the server. Return each sample's, or set "
                    "vllm_importance_sampling_correction=False."
                )
            return output

        return checked
