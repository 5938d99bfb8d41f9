"""TRL's asynchronous distillation trainer, with its student and teachers on rollout servers."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback

from rollout_client.training.server import Server, Target
from rollout_client.training.servers import Servers
from rollout_client.trl.distillation_config import AsyncDistillationConfig
from rollout_client.trl.distillation_loop import DistillationLoop
from rollout_client.trl.internals.async_trainers import can_use_flash_attention
from rollout_client.trl.internals.distillation import DistillationBase
from rollout_client.trl.options import sampling_options
from rollout_client.trl.teachers import check_http_teacher, check_teacher, start_teachers

_RECURRENT_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"}


class AsyncDistillationTrainer(DistillationBase):
    """TRL's `AsyncDistillationTrainer`, with the same arguments."""

    args: AsyncDistillationConfig

    def __init__(
        self,
        model: str | PreTrainedModel,
        args: AsyncDistillationConfig | None = None,
        train_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: Any = None,
    ) -> None:
        args = self._before_construction(model, args, AsyncDistillationConfig, processing_class)
        stored = args.dtype if isinstance(model, str) else str(model.dtype).removeprefix("torch.")
        dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else stored
        self._construct(
            [*args._teachers(), *args._teacher_urls()],
            flash=can_use_flash_attention(args.device, dtype),
            model=model,
            args=args,
            train_dataset=train_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
        )
        self._refuse_recurrent_layers()
        self._after_construction()

    def _refuse_recurrent_layers(self) -> None:
        """In 16 bits the parity check cannot tell their effect from rounding."""
        student = self._bare_model
        layers = getattr(student.config.get_text_config(), "layer_types", None) or ()
        if recurrent := _RECURRENT_LAYERS & set(layers):
            raise ValueError(
                f"The student, {type(student).__name__}, has {min(recurrent)!r} layers. TRL packs "
                "several samples into one row, and such layers carry state from one sample into "
                "the next, so the loss would be wrong. Choose a student with attention layers "
                "only. A teacher may have any layers."
            )

    def _open_servers(self, model: str, servers: Servers) -> Server:
        args, tokenizer = self.args, self._text_tokenizer
        loading = start_teachers(args, servers, tokenizer)
        student = super()._open_servers(model, servers)
        teachers = {
            name: check_teacher(name, server, student, tokenizer)
            for name, server in loading.items()
        }
        for name, url in args._teacher_urls().items():
            target = Target(url=url, timeout=args.vllm_server_timeout)
            teachers[name] = check_http_teacher(name, target, student, tokenizer)
        self.rollout_worker.loop_factory = partial(
            DistillationLoop,
            teachers=teachers,
            options=sampling_options(args),
            seed=args.seed,
            vocab_size=student.wait().vocab_size,
        )
        return student

    def _logprob_temperature(self) -> float:
        return 1.0

    def _logprobs(self, sequences: list[list[int]]) -> torch.Tensor:
        # In one row, as the trainer packs them, so that attention across samples would show.
        device = self.accelerator.device
        ids = torch.tensor([token for tokens in sequences for token in tokens], device=device)
        positions = torch.cat([torch.arange(len(tokens), device=device) for tokens in sequences])
        with self.accelerator.autocast():
            outputs = self.model(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        table = torch.log_softmax(outputs.logits[0, :-1].float(), dim=-1)
        return table.gather(1, ids[1:, None])[positions[1:] > 0, 0]
