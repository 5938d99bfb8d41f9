"""TRL's synchronous GRPO trainer, with a rollout server as its generation engine."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object
from transformers import ProcessorMixin, TrainerCallback
from transformers.image_utils import load_image

from rollout_client.trl.batches import Batch, Completion, Group, grouped
from rollout_client.trl.grpo_config import GRPOConfig
from rollout_client.trl.internals.grpo import GrpoBase
from rollout_client.trl.sampler import Sampler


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
        self._construct(
            model=model,
            reward_funcs=reward_funcs,
            args=self._before_construction(model, args, GRPOConfig, processing_class),
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            reward_processing_classes=reward_processing_classes,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            tools=tools,
            rollout_func=rollout_func,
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
        self._publish()
        self._check_parity()

    def _on_train_end(self) -> None:
        self._publish()

    def _publish(self) -> None:
        assert self._link is not None
        # Version 0 is what a server starts with.
        self._version = self.state.global_step + 1
        self._link.send(self._version)
        self._mark_synced(self.state.global_step)

    def _complete(
        self, prompts: list[list[int]], images: Any, group_size: int, with_candidates: bool
    ) -> list[Completion]:
        assert self._link is not None
        by_rank: list[list[Group]] = gather_object([grouped(prompts, images, group_size)])
        everyone = [group for groups in by_rank for group in groups]
        done = self._link.ranks.on_main(lambda: self._sample(everyone, with_candidates))
        earlier = by_rank[: self.accelerator.process_index]
        start = sum(group.size for groups in earlier for group in groups)
        return done[start : start + len(prompts)]

    def _sample(self, groups: list[Group], with_candidates: bool) -> list[Completion]:
        link = self._link
        assert link is not None
        link.tend()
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
        sampler = Sampler(link.target(), lambda: self._version, seed, call_seconds=math.inf)
        return Batch(groups, options, banned).run(sampler, link.watchdog())

    def _after_generating(self) -> None:
        # Outside of training no later sync would wake a server that is not ours.
        if self._link is not None and self.args.vllm_enable_sleep_mode and self.is_in_train:
            self._link.ranks.on_main(self._link.sleep)
            # The next batch needs a sync even if no step comes first, as in an evaluation.
            self._mark_synced(None)
