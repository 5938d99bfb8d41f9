"""TRL's AsyncGRPO trainer on a rollout server."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, TrainerCallback

from rollout_client.trl.config import AsyncGRPOConfig
from rollout_client.trl.internals.async_grpo import AsyncGrpoBase
from rollout_client.trl.internals.async_trainers import can_use_flash_attention
from rollout_client.trl.tree_attention import use_tree_attention
from rollout_client.trl.worker import AsyncRolloutWorker


class AsyncGRPOTrainer(AsyncGrpoBase):
    """`trl.AsyncGRPOTrainer`, with the same arguments, sampling over `args.transport`."""

    args: AsyncGRPOConfig

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: Callable[..., Any] | list[Callable[..., Any]] | None = None,
        args: AsyncGRPOConfig | None = None,
        train_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
        tools: list[Callable[..., Any]] | None = None,
        environment_factory: Callable[[], Any] | dict[str, Callable[[], Any]] | None = None,
    ) -> None:
        config = self._before_construction(model, args, AsyncGRPOConfig, processing_class)

        def worker(*args: Any, max_dropped_groups: int | None, **kwargs: Any) -> object:
            # TRL's own limit is the size of the dataset, and a streamed one has none.
            limit = min(config.max_dropped_groups, max_dropped_groups or config.max_dropped_groups)
            return AsyncRolloutWorker(*args, max_dropped_groups=limit, **kwargs)

        self._construct(
            worker,
            model=model,
            reward_funcs=reward_funcs,
            args=config,
            train_dataset=train_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            tools=tools,
            environment_factory=environment_factory,
        )
        if not can_use_flash_attention(self.accelerator.device, self.compute_dtype):
            use_tree_attention(self._bare_model)
        self._after_construction()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._has_versions and self.accelerator.is_main_process:
            # TRL's own figure is taken a batch earlier, and from the version a group began at.
            oldest, mean, newest = self._batch_versions(inputs)
            self._record("sample/true_staleness_mean", self.model_version - mean)
            self._record("sample/true_staleness_max", self.model_version - oldest)
            self._record("sample/mixed_versions_frac", (oldest != newest).float())
        return super().training_step(model, inputs, num_items_in_batch)  # type: ignore[no-untyped-call]
