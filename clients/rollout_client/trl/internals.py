"""Every use of a name that TRL does not make public, checked when this module is imported.

TRL's modules are never changed. Where one of its functions builds a part that we replace, a private
copy of the function runs with that name bound to ours. The two base classes here turn TRL's private
methods into the hooks that the rest of this package fills in.
"""

import asyncio
import math
import multiprocessing
import os
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
import trl
from trl.trainer import async_grpo_trainer as grpo
from trl.trainer.utils import get_peak_flops_per_device

from rollout_client.trl.link import ServerLink

_OWN_NAMES = {
    "": "_chain_to_sequences _flash_attn _iter_vllm_named_params unpad_tree",
    "TreeRow": "add pack",
    "DataCollatorForRollout": "torch_call",
    "AsyncRolloutLoop": (
        "_check_sampling_replay _control_loop _generate_loop _init_kv_cap _post _push_metrics "
        "_run_loops _score_group"
    ),
    "AsyncGRPOTrainer": "_init_lora_sync _sync_weight",
}
_USED_NAMES = {
    "AsyncRolloutLoop.__init__": "_metrics_queue rollout_buffer",
    "AsyncRolloutLoop._generate_loop": "_chain_to_sequences",
    "AsyncGRPOTrainer.__init__": (
        "AsyncRolloutWorker AsyncVLLMClient WeightTransferClient _metrics get_peak_flops_per_device"
    ),
    "AsyncGRPOTrainer.get_train_dataloader": (
        "DataCollatorForRollout get_max_model_len wait_for_server_ready"
    ),
    "AsyncGRPOTrainer._sync_weight_merged": "pause resume send_weights",
    "_TrainBeginCallback.on_train_begin": "_sync_weight init_weight_transfer",
}


def check_trl() -> None:
    """Fails now for a TRL whose insides have moved, and not in the middle of a run."""

    def find(path: str) -> Any:
        found: Any = grpo
        for name in filter(None, path.split(".")):
            found = getattr(found, name, None)
        return found

    missing = [
        f"{owner}.{name}".lstrip(".")
        for owner, names in _OWN_NAMES.items()
        for name in names.split()
        if find(f"{owner}.{name}") is None
    ] + [
        f"{name} in {function}"
        for function, names in _USED_NAMES.items()
        for name in names.split()
        if name not in (find(f"{function}.__code__.co_names") or ())
    ]
    if missing:
        raise ImportError(
            f"trl {trl.__version__} lacks what the adapter relies on: {', '.join(missing)}. "
            "Install a version that has it with: pip install 'rollout-grpc[trl]'"
        )


check_trl()


def _rebound(function: Any, **names: object) -> Callable[..., Any]:
    """A copy of `function` that sees `names` in place of its module's own."""
    copy = types.FunctionType(
        function.__code__,
        function.__globals__ | names,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# Packed rows


def flash_attention_loads() -> bool:
    try:
        grpo._flash_attn()
    except Exception:  # The kernel comes from the Hub, and is built for only some devices.
        return False
    return True


def pack_tree(sequences: Sequence[Sequence[int]]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Packs sequences as the trainer does.

    Returns the row, and the positions in the row that predict each sequence's tokens
    from the second on, laid end to end.
    """
    row = grpo.TreeRow()
    for tokens in sequences:
        zeros = np.zeros(len(tokens), dtype=np.int64)
        row.add(
            {
                "input_ids": np.asarray(tokens, dtype=np.int64),
                "completion_mask": zeros + 1,
                "old_log_probs": zeros,
                "sampling_mask_counts": zeros,
                "sampler_ids": np.zeros((len(tokens), 0)),
                "sampler_log_probs": np.zeros((len(tokens), 0)),
                "advantage": 0.0,
                "group_id": 0,
            }
        )
    packed = {name: tensor[None] for name, tensor in row.pack().items()}
    return packed, packed["token_index"][0]


def tree_inputs(packed: dict[str, torch.Tensor], device: torch.device) -> dict[str, Any]:
    """A packed row as the arguments of a forward pass."""
    packed = {name: tensor.to(device) for name, tensor in packed.items()}
    return {name: packed[name] for name in ("input_ids", "position_ids")} | grpo.unpad_tree(packed)


# Policy versions, on their way from a sampled turn to the step that trains on it


@dataclass(frozen=True)
class VersionedTurn(grpo.TurnRecord):
    policy_versions: tuple[int, ...] = ()


_VERSION_KEYS = ("policy_version_oldest", "policy_version_mean", "policy_version_newest")
_BATCH_VERSIONS = "global_policy_versions"


def _chain_with_versions(rollout: grpo.Rollout) -> tuple[list[grpo.TrainingSequence], list[int]]:
    def versions(turn: grpo.TurnRecord) -> list[float]:
        known = turn.policy_versions if isinstance(turn, VersionedTurn) else ()
        return (
            list(known) if len(known) == len(turn.output_ids) else [math.nan] * len(turn.output_ids)
        )

    # TRL decides which turns and tokens make up each row. Passing the versions through in place of
    # the logprobs lays them out in just the same way.
    turns = [replace(turn, output_log_probs=versions(turn)) for turn in rollout.turns]
    layouts, _ = grpo._chain_to_sequences(replace(rollout, turns=turns))
    rows, drifts = grpo._chain_to_sequences(rollout)
    for row, layout in zip(rows, layouts, strict=True):
        trained = np.asarray(layout.completion_mask, dtype=bool)
        vars(row)["policy_versions"] = np.asarray(layout.old_log_probs)[trained]
    return rows, drifts


class _VersionCollator(grpo.DataCollatorForRollout):
    """Moves the versions from each sample's metrics, which TRL would average, into the batch."""

    def torch_call(self, examples: list[Any]) -> dict[str, Any]:
        versions = []
        for sample in (sample for row in examples[0] for sample in row.samples):
            sample["metrics"] = metrics = dict(sample["metrics"])
            versions.append([metrics.pop(key) for key in _VERSION_KEYS])
        batch = super().torch_call(examples)
        batch[_BATCH_VERSIONS] = torch.tensor(versions).repeat(self.num_processes, 1, 1)
        return batch


# The loop, in the worker's process

_POLL_SECONDS = 2


class LoopBase(grpo.AsyncRolloutLoop):
    """TRL's loop without the parts that speak HTTP.

    Users override `setup` and `close` without calling the base class, so the hooks are others, with
    names that a subclass is unlikely to have.
    """

    def _rollout_connection(self) -> AbstractAsyncContextManager[None]:
        raise NotImplementedError

    async def _rollout_server_metrics(self) -> dict[str, float]:
        raise NotImplementedError

    async def _run_loops(self, stop_event: asyncio.Event) -> None:
        try:
            async with self._rollout_connection():
                await super()._run_loops(stop_event)
        finally:
            if stop_event.is_set():
                # Nobody reads these any more, and a process cannot exit while it has more to send.
                self.rollout_buffer.cancel_join_thread()
                self._metrics_queue.cancel_join_thread()

    async def _generate_loop(self, stop_event: asyncio.Event) -> None:
        generate = _rebound(
            grpo.AsyncRolloutLoop._generate_loop, _chain_to_sequences=_chain_with_versions
        )
        generating = asyncio.create_task(generate(self, stop_event))
        # TRL would finish every rollout in flight first, and nothing would be trained on them.
        stopping = asyncio.create_task(stop_event.wait())
        stopping.add_done_callback(lambda _: generating.cancel())
        await asyncio.wait([generating])
        stopping.cancel()
        if not generating.cancelled():
            generating.result()

    async def _score_group(self, group: grpo.RolloutGroup) -> list[grpo.RolloutSample]:
        samples = await super()._score_group(group)
        rows = [row for rows in group.completions_sequences for row in rows] if samples else []
        for sample, row in zip(samples, rows, strict=True):
            # A turn that a user's loop made itself has no versions. It is no older than its group.
            versions = np.nan_to_num(vars(row)["policy_versions"], nan=group.model_version)
            summary = map(float, (versions.min(), versions.mean(), versions.max()))
            sample.metrics.update(zip(_VERSION_KEYS, summary, strict=True))
        return samples

    async def _control_loop(self, stop_event: asyncio.Event) -> None:
        trainer, parent = multiprocessing.parent_process(), os.getppid()
        while not stop_event.is_set():
            self._push_metrics(dict(await self._rollout_server_metrics()))
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), _POLL_SECONDS)
            # A killed trainer cannot stop its worker. `is_alive` alone is fooled by its forks.
            if trainer is not None and not (trainer.is_alive() and os.getppid() == parent):
                stop_event.set()

    async def _check_sampling_replay(self) -> None:
        """Our server always has processed logprobs and candidate sets."""

    async def _init_kv_cap(self) -> None:
        """Our server queues what its cache has no room for."""

    async def _post(self, path: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{type(self).__name__} posts to vLLM's {path}, but transport is 'grpc'. "
            "Sample with `super().generate_one_turn(...)`, or set transport='http'."
        )


# The trainer


class _VllmStandIn:
    """What the trainer calls on its `vllm_client` and its `weight_transfer`."""

    def __init__(self, trainer: grpo.AsyncGRPOTrainer, link: ServerLink) -> None:
        self._trainer = trainer
        self._link = link

    def get_max_model_len(self) -> int:
        return self._link.client.info().max_model_len

    def send_weights(self, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._link.push(weights, self._trainer.model_version)

    def _nothing(self) -> None:
        """The link is open throughout training, and an update needs no pause.

        TRL raises its version before it sends, and requests wait for that version.
        """

    wait_for_server_ready = init_weight_transfer = pause = resume = destroy = _nothing


class TrainerBase(grpo.AsyncGRPOTrainer):
    """TRL's trainer with its server behind `link`, or with its own vLLM parts if that is None."""

    model: Any
    _link: ServerLink | None

    def _construct(
        self, link: ServerLink | None, worker: Callable[..., object], **arguments: Any
    ) -> None:
        def peak_flops(accelerator: Any, dtype: str) -> float | None:
            on_cuda = accelerator.device.type == "cuda"
            return get_peak_flops_per_device(accelerator, dtype) if on_cuda else None

        self._link = link
        self._synced = False
        names: dict[str, object] = {
            "AsyncRolloutWorker": worker,
            "get_peak_flops_per_device": peak_flops,
        }
        if link is not None:
            stand_in = _VllmStandIn(self, link)
            names["AsyncVLLMClient"] = names["WeightTransferClient"] = lambda *_, **__: stand_in
        _rebound(grpo.AsyncGRPOTrainer.__init__, **names)(self, **arguments)

    def _after_first_sync(self) -> None:
        """Runs on every rank, before the worker starts."""
        raise NotImplementedError

    def _sync(self) -> None:
        self._sync_weight()

    def _record(self, metric: str, values: torch.Tensor) -> None:
        self._metrics["train"][metric].extend(values.tolist())

    def _base_weights(self) -> dict[str, torch.Tensor]:
        """The model's tensors under their own names, without any adapter."""
        return dict(grpo._iter_vllm_named_params(self.model))

    def _tree_logprobs(self, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        """What a training step would compute for each sequence's tokens from the second on."""
        packed, predicting = pack_tree(sequences)
        device = self.accelerator.device
        outputs = self.model(
            **tree_inputs(packed, device),
            shift_labels=packed["shift_labels"].to(device),
            fused_lm_head=True,
        )
        logprobs: torch.Tensor = outputs.log_probs.flatten().float().cpu()
        return logprobs[predicting]

    @staticmethod
    def _batch_versions(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """The oldest, mean and newest version of the trained tokens: one column per sample."""
        return inputs[_BATCH_VERSIONS][0].T

    def get_train_dataloader(self) -> Any:
        build: Callable[..., Any] = grpo.AsyncGRPOTrainer.get_train_dataloader
        if self._link is not None:
            build = _rebound(build, DataCollatorForRollout=_VersionCollator)
        return build(self)

    def _init_lora_sync(self, model: Any) -> bool:
        """False asks for the adapter merged into the base weights."""
        return self._link is None and super()._init_lora_sync(model)

    def _sync_weight(self) -> None:
        super()._sync_weight()  # type: ignore[no-untyped-call]
        if not self._synced:
            self._synced = True
            self._after_first_sync()
