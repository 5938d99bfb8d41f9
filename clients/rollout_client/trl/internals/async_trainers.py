"""What TRL's two asynchronous trainers have in common."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import data_loader
from trl.trainer import async_grpo_trainer as grpo
from trl.trainer.utils import get_peak_flops_per_device

from rollout_client.trl.internals import require
from rollout_client.trl.rollouts import Rollouts
from rollout_client.trl.trainer import RolloutTrainer

require(data_loader, {"DataLoaderDispatcher": "_fetch_batches"})
require(grpo, {"": "_flash_attn"})


def require_trainer(module: Any, trainer: str, client: str) -> None:
    built = f"AsyncRolloutWorker {client} WeightTransferClient"
    require(
        module,
        {trainer: "_init_lora_sync _sync_weight"},
        {
            f"{trainer}.__init__": f"{built} _metrics get_peak_flops_per_device",
            f"{trainer}.get_train_dataloader": (
                "get_max_model_len rollout_queue wait_for_server_ready"
            ),
            f"{trainer}._sync_weight": "_sync_weight_merged",
            "_TrainBeginCallback.on_train_begin": "_sync_weight init_weight_transfer",
        },
    )


def can_use_flash_attention(device: torch.device, dtype: str) -> bool:
    if device.type != "cuda" or dtype not in ("bfloat16", "float16"):
        return False
    if torch.cuda.get_device_capability(device)[0] < 8:
        return False
    try:
        grpo._flash_attn()
    except Exception:  # The kernel comes from the Hub, and is built for only some devices.
        return False
    return True


class _VllmStandIn:
    """What the trainer still calls on its `vllm_client` and its `weight_transfer`."""

    def __init__(self, trainer: RolloutTrainer) -> None:
        self._trainer = trainer

    def get_max_model_len(self) -> int:
        return self._trainer.rollout_client.info().max_model_len

    def _nothing(self) -> None:
        """The link is open throughout training."""

    wait_for_server_ready = init_weight_transfer = destroy = _nothing


class AsyncTrainerBase(RolloutTrainer):
    """Goes before one of TRL's asynchronous trainers among the base classes."""

    model_version: int
    rollout_queue: Any
    rollout_worker: Any
    _sync_weight: Any
    _synced_step: int | None = None
    _worker_has_run = False

    def _replacements(self, client: str) -> dict[str, object]:
        """For the names that TRL's constructor uses."""

        def peak_flops(accelerator: Any, dtype: str) -> float | None:
            on_cuda = accelerator.device.type == "cuda"
            return get_peak_flops_per_device(accelerator, dtype) if on_cuda else None

        names: dict[str, object] = {"get_peak_flops_per_device": peak_flops}
        if self._link is not None:
            names[client] = names["WeightTransferClient"] = lambda *_, **__: _VllmStandIn(self)
        return names

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._worker_has_run:
            raise RuntimeError(
                "TRL starts the rollout worker only once. To train further, build a new trainer "
                "and pass resume_from_checkpoint."
            )
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        link, worker = self._link, self.rollout_worker
        if link is None:
            return self._build_dataloader()

        def watch() -> None:
            worker.check_health(self.args.rollout_worker_timeout)
            link.recover()

        if link.ranks.is_main:
            self.rollout_queue = Rollouts(worker.rollout_buffer, watch, link, self.args)
        loader = self._build_dataloader()
        dispatch: Callable[[Iterator[Any]], Any] = loader._fetch_batches

        # The other ranks would wait in accelerate's broadcast, out of reach of a call to help
        # gather the weights for a restarted server.
        def fetch(batches: Iterator[Any]) -> Any:
            fetched: list[Any] = []
            link.ranks.on_main(lambda: fetched.append(next(batches)))
            return dispatch(iter(fetched))

        loader._fetch_batches = fetch
        return loader

    def _build_dataloader(self) -> Any:
        return super().get_train_dataloader()

    def _label(self) -> int:
        assert self._link is not None

        def label() -> int:
            # Between two syncs the weights move on, so sending them again may take a new label too.
            if self._synced_step != self._steps_taken:
                self._synced_step = self._steps_taken
                self.model_version += 1
                # From here on requests wait for the new version, so the server needs no pause.
                self.rollout_worker.update_model_version(self.model_version)
            return self.model_version

        self.model_version = self._link.ranks.on_main(label)
        return self.model_version

    def _may_sync_early(self) -> bool:
        return bool(self.state.global_step % self.args.weight_sync_steps == 0)

    def _on_train_end(self) -> None:
        link = self._link
        assert link is not None
        if link.ranks.on_main(lambda: link.is_behind):
            link.send()

    def _init_lora_sync(self, model: Any) -> bool:
        """True would have TRL write adapters to a shared disk. The link sends them itself."""
        return self._link is None and super()._init_lora_sync(model)  # type: ignore[misc]

    def _sync_weight_merged(self, t0: float) -> tuple[float, float, float]:
        """Returns when the pause, the barrier and the transfer ended."""
        is_first, self._worker_has_run = not self._worker_has_run, True
        if self._link is None:
            return super()._sync_weight_merged(t0)  # type: ignore[misc, no-any-return]
        self._sync()
        if is_first and self.rollout_worker is not None:
            self.rollout_worker._target = self._link.target()
        return t0, t0, time.time()
