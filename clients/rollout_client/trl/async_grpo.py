"""TRL's AsyncGRPO trainer on a rollout server."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, is_peft_model
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState

from rollout_client import RolloutClient
from rollout_client.trl.config import AsyncGRPOConfig
from rollout_client.trl.internals import TrainerBase, flash_attention_loads
from rollout_client.trl.link import ServerLink
from rollout_client.trl.parity import Probe
from rollout_client.trl.tree_attention import use_tree_attention
from rollout_client.trl.worker import AsyncRolloutWorker


class AsyncGRPOTrainer(TrainerBase):
    """`trl.AsyncGRPOTrainer`, with the same arguments, sampling over `args.transport`."""

    args: AsyncGRPOConfig
    processing_class: Any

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
        if args is None:
            name = model if isinstance(model, str) else str(model.name_or_path)
            args = AsyncGRPOConfig(f"{name.split('/')[-1]}-AsyncGRPO")
        if not isinstance(args, AsyncGRPOConfig):
            raise TypeError(
                f"args is a {type(args).__module__}.{type(args).__name__}. "
                "Import AsyncGRPOConfig from rollout_client.trl too."
            )
        self._construct(
            ServerLink(args, args.vllm_server_timeout) if args.transport == "grpc" else None,
            AsyncRolloutWorker,
            model=model,
            reward_funcs=reward_funcs,
            args=args,
            train_dataset=train_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            tools=tools,
            environment_factory=environment_factory,
        )
        as_published = (
            isinstance(model, str)
            and self.processing_class.name_or_path == model
            and set(args.model_init_kwargs or ()) <= {"dtype"}
        )
        self._model_name = str(model) if as_published else None
        if not self._can_use_flash_attention():
            use_tree_attention(self._bare_model)
        if self._link is not None:
            self.add_callback(_FinalSync(self._sync, args.weight_sync_steps))

    @property
    def rollout_client(self) -> RolloutClient:
        """A client of the server, for callbacks. It is open during `train`, on the main process."""
        if self._link is None:
            raise RuntimeError("There is no rollout client, because transport is 'http'.")
        return self._link.client

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._synced:
            raise RuntimeError(
                "TRL starts the rollout worker only once. To train further, build a new trainer "
                "and pass resume_from_checkpoint."
            )
        with ExitStack() as stack:
            if self._link is not None and self.accelerator.is_main_process:
                assert isinstance(self.rollout_worker, AsyncRolloutWorker)
                self.rollout_worker.rollout_server = stack.enter_context(
                    self._link.open(self._checkpoint, self.compute_dtype)
                )
            return super().train(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._link is not None and self.accelerator.is_main_process:
            # TRL's own figure is taken a batch earlier, and from the version a group began at.
            oldest, mean, newest = self._batch_versions(inputs)
            self._record("sample/true_staleness_mean", self.model_version - mean)
            self._record("sample/true_staleness_max", self.model_version - oldest)
            self._record("sample/mixed_versions_frac", (oldest != newest).float())
        return super().training_step(model, inputs, num_items_in_batch)  # type: ignore[no-untyped-call]

    def _after_first_sync(self) -> None:
        if self._link is None:
            return
        probe = None
        if self.accelerator.is_main_process:
            probe = Probe.take(self._link.client, self.processing_class, self.args.temperature)
        # A sharded model's forward pass needs every rank.
        (probe,) = broadcast_object_list([probe])
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            logprobs = self._tree_logprobs(probe.sequences)
        self.model.train(was_training)
        gap = probe.check(logprobs, self.compute_dtype, self.args.max_logprob_gap)
        self._record("sampling/startup_logprob_gap", torch.tensor([gap]))

    def _can_use_flash_attention(self) -> bool:
        device = self.accelerator.device
        return (
            device.type == "cuda"
            and self.compute_dtype in ("bfloat16", "float16")
            and torch.cuda.get_device_capability(device)[0] >= 8
            and flash_attention_loads()
        )

    @property
    def _bare_model(self) -> Any:
        return self.model.get_base_model() if is_peft_model(self.model) else self.model

    @contextmanager
    def _checkpoint(self) -> Iterator[str]:
        """What a server of our own loads. A model that no name describes is saved for it."""
        if self._model_name is not None:
            yield self._model_name
            return
        with tempfile.TemporaryDirectory(
            prefix=".server-", dir=self.args.output_dir, ignore_cleanup_errors=True
        ) as folder:
            self._bare_model.save_pretrained(folder, state_dict=self._base_weights())
            self.processing_class.save_pretrained(folder)
            yield folder


class _FinalSync(TrainerCallback):
    """Leaves the server with the trained weights when the last step falls between two syncs."""

    def __init__(self, sync: Callable[[], None], every: int) -> None:
        self._sync = sync
        self._every = every

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_training_stop and state.global_step % self._every:
            self._sync()
