"""What the trainers that take turns with their server have in common."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import ProcessorMixin
from transformers.image_utils import load_image

from rollout_client import GenerateOptions
from rollout_client.training.batches import Batch, Completion, Group, grouped
from rollout_client.training.parity import plain_logprobs
from rollout_client.training.sampler import Sampler, run_watched
from rollout_client.trl.internals.sync_trainers import SyncTrainerBase
from rollout_client.trl.options import batch_options
from rollout_client.weights.sharding import is_sharded

logger = logging.getLogger(__name__)


class SyncTrainer(SyncTrainerBase):
    """Goes before a trainer that builds TRL's `VLLMGeneration` among the base classes."""

    _takes_turns = True
    _batches = 0
    _sampled_version: int | None = None
    """Of the batch that the current call of `training_step` has sampled."""
    _trained_version: int | None = None

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._connected():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._connected():
            return super().predict(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._sampled_version = None
        loss = super().training_step(*args, **kwargs)
        if self._sampled_version is not None or not self._reuses_batches:
            self._trained_version = self._sampled_version
        if self._trained_version is not None:
            staleness = self._label() - self._trained_version
            self._record("sample/true_staleness_mean", torch.tensor([staleness]))
        return loss

    def _after_construction(self) -> None:
        self.compute_dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(
            self.accelerator.mixed_precision, str(self.model.dtype).removeprefix("torch.")
        )
        super()._after_construction()

    @contextmanager
    def _connected(self) -> Iterator[None]:
        if self._link is not None and not self._link.is_open:
            self._forget_last_sync()
        with super()._connected():
            yield

    def _on_train_begin(self) -> None:
        if self.accelerator.is_main_process:
            for notice in self.args._notices():
                logger.warning("%s", notice)
        super()._on_train_begin()

    def _on_train_end(self) -> None:
        assert self._link is not None
        self._link.send()

    def _label(self) -> int:
        return self._steps_taken + 1  # Version 0 is what a server starts with.

    def _may_sync_early(self) -> bool:
        # Nothing is sampled between two batches, so an unscheduled sync only costs its time.
        return self._samples_next_step() or is_sharded(self.model)

    def _logprob_temperature(self) -> float:
        return 1.0

    def _logprobs(self, sequences: list[list[int]]) -> torch.Tensor:
        with self.accelerator.autocast():
            return plain_logprobs(self.model, self.accelerator.device, sequences)

    def _complete(self, prompts: list[list[int]], images: Any, group_size: int) -> list[Completion]:
        link = self._link
        assert link is not None
        # A trainer that syncs only every few steps knows of neither.
        if link.ranks.on_main(lambda: link.is_asleep or not link.version):
            self._sync()
        by_rank = link.ranks.gather(grouped(prompts, images, group_size))
        everyone = [group for groups in by_rank for group in groups]
        done, self._sampled_version = link.ranks.on_main(
            lambda: (self._sample(everyone), link.version)
        )
        earlier = by_rank[: self.accelerator.process_index]
        start = sum(group.size for groups in earlier for group in groups)
        return done[start : start + len(prompts)]

    def _sample(self, groups: list[Group]) -> list[Completion]:
        link = self._link
        assert link is not None
        link.recover()
        link.policy_calls += 1
        for group in groups:
            # A prompt may name a file or a URL, which the trainer's processor has opened too.
            group.images = [load_image(i) if isinstance(i, str) else i for i in group.images]
        options = self._sampling_options()
        options["return_sampling_mask"] = self.vllm_generation.return_sampling_mask
        sees_images = isinstance(self.processing_class, ProcessorMixin)
        banned = (self.model.config.image_token_id,) if sees_images else ()
        self._batches += 1
        # One seed for every call would give each batch the same random numbers.
        seed = f"{options.pop('seed', self.args.seed)}/{self._batches}"
        # A batch of long completions outlasts TRL's timeout, which is meant for a server's start.
        sampler = Sampler(link.target(), lambda: link.version, seed, call_seconds=math.inf)
        return run_watched(Batch(groups, options, banned).sample(sampler), link.watchdog())

    def _sampling_options(self) -> GenerateOptions:
        """From what the trainer gave its `VLLMGeneration`, less the ids that it adds by itself."""
        settings, ends = self.vllm_generation, self._end_token_ids()
        options = batch_options(settings, settings.structured_outputs_regex, ends)
        if self.args._generation_kwargs().get("ignore_eos"):
            options["stop_token_ids"] = self.args._sampling_options([])["stop_token_ids"]
        return options

    def _end_token_ids(self) -> list[int]:
        if (known := getattr(self, "eos_token_ids", None)) is not None:
            return list(known)
        ids = self._bare_model.generation_config.eos_token_id
        ids = [self._text_tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])]
        return [token for token in ids if token is not None]

    def _free_the_device(self) -> None:
        # Outside of training no later sync would wake a server that is not ours.
        sleeps = getattr(self.args, "vllm_enable_sleep_mode", False)
        if self._link is not None and sleeps and self.is_in_train:
            self._link.sleep()
            # The next batch needs a sync even if no step comes first, as in an evaluation.
            self._forget_last_sync()
