"""TRL's synchronous GRPO trainer, with a rollout server as its generation engine."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from transformers import ProcessorMixin, TrainerCallback
from transformers.image_utils import load_image

from rollout_client.training.batches import Batch, Completion, Group, grouped
from rollout_client.training.sampler import Sampler, run_watched
from rollout_client.trl.grpo_config import GRPOConfig
from rollout_client.trl.internals.grpo import GrpoBase
from rollout_client.weights.sharding import is_sharded

logger = logging.getLogger(__name__)


class GRPOTrainer(GrpoBase):
    """`trl.GRPOTrainer`, with the same arguments. It is GSPO too, as in TRL."""

    args: GRPOConfig
    _takes_turns = True

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: list[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., Any] | None = None,
        environment_factory: Callable[[], Any] | dict[str, Callable[[], Any]] | None = None,
    ) -> None:
        args = self._before_construction(model, args, GRPOConfig, processing_class)
        self._construct(
            model=model,
            reward_funcs=reward_funcs,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            reward_processing_classes=reward_processing_classes,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            tools=tools,
            rollout_func=rollout_func and self._checked(rollout_func),
            environment_factory=environment_factory,
        )
        self.compute_dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(
            self.accelerator.mixed_precision, str(self.model.dtype).removeprefix("torch.")
        )
        self._batches = 0
        self._after_construction()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._connected():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._connected():
            return super().predict(*args, **kwargs)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        if self._link is not None and not self._link.is_open:
            self._mark_synced(None)
        with super()._connected():
            yield

    def _on_train_begin(self) -> None:
        if self.args._loss_notice and self.accelerator.is_main_process:
            logger.warning("%s", self.args._loss_notice)
        super()._on_train_begin()

    def _on_train_end(self) -> None:
        assert self._link is not None
        self._link.send()

    def _label(self) -> int:
        return self._steps_taken + 1  # Version 0 is what a server starts with.

    def _may_sync_early(self) -> bool:
        # Nothing is sampled between two batches, so an unscheduled sync only costs its time.
        return self._samples_next_step() or is_sharded(self.model)

    def _checked(self, rollout_func: Callable[..., Any]) -> Callable[..., Any]:
        link = self._link
        if link is None:
            return rollout_func

        @wraps(rollout_func)
        def checked(*args: Any) -> Any:
            calls = link.policy_calls
            output = rollout_func(*args)
            # The ranks wait for each other here, where no timeout cuts a long batch short.
            if not any(link.ranks.gather(link.policy_calls != calls)) and link.ranks.is_main:
                link.warn_of_outside_samples("rollout_func")
            if self.args.vllm_importance_sampling_correction and output.get("logprobs", 0) is None:
                raise ValueError(
                    "rollout_func returned None as logprobs, and the loss needs them to correct "
                    "for the server. Return each sample's, or set "
                    "vllm_importance_sampling_correction=False."
                )
            return output

        return checked

    def _complete(
        self, prompts: list[list[int]], images: Any, group_size: int, with_candidates: bool
    ) -> list[Completion]:
        assert self._link is not None
        by_rank = self._link.ranks.gather(grouped(prompts, images, group_size))
        everyone = [group for groups in by_rank for group in groups]
        done = self._link.ranks.on_main(lambda: self._sample(everyone, with_candidates))
        earlier = by_rank[: self.accelerator.process_index]
        start = sum(group.size for groups in earlier for group in groups)
        return done[start : start + len(prompts)]

    def _sample(self, groups: list[Group], with_candidates: bool) -> list[Completion]:
        link = self._link
        assert link is not None
        link.recover()
        link.policy_calls += 1
        for group in groups:
            # A prompt may name a file or a URL, which the trainer's processor has opened too.
            group.images = [load_image(i) if isinstance(i, str) else i for i in group.images]
        options = self.args._sampling_options(self.eos_token_ids)
        options["return_sampling_mask"] = with_candidates
        sees_images = isinstance(self.processing_class, ProcessorMixin)
        banned = (self.model.config.image_token_id,) if sees_images else ()
        self._batches += 1
        seed = f"{self.args.seed}/{self._batches}"
        # A batch of long completions outlasts TRL's timeout, which is meant for a server's start.
        sampler = Sampler(link.target(), lambda: link.version, seed, call_seconds=math.inf)
        return run_watched(Batch(groups, options, banned).sample(sampler), link.watchdog())

    def _free_the_device(self) -> None:
        # Outside of training no later sync would wake a server that is not ours.
        if self._link is not None and self.args.vllm_enable_sleep_mode and self.is_in_train:
            self._link.sleep()
            # The next batch needs a sync even if no step comes first, as in an evaluation.
            self._mark_synced(None)
