"""Builds an engine from the operator's options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rollout_grpc.core.catalog import first_few
from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.machine import usable_cores
from rollout_grpc.core.weights import DType
from rollout_grpc.engine.admission import Admission
from rollout_grpc.engine.engine import Engine
from rollout_grpc.engine.jobs import Job
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.model.conventions import has_dynamic_rope, longest_context, stated_context
from rollout_grpc.model.devices import fast_dtype, free_memory, pick_device
from rollout_grpc.model.loading import Checkpoint
from rollout_grpc.multimodal.loading import load_preprocessors
from rollout_grpc.runners.interface import Capabilities, Runner
from rollout_grpc.runners.paged.deterministic import AdaptersApart
from rollout_grpc.runners.selection.select import RunnerConfig, select_runner
from rollout_grpc.scheduling.cache_manager import CacheManager
from rollout_grpc.scheduling.scheduler import Limits, Scheduler
from rollout_grpc.tokenization.tokenizer import NO_VISION, TextCodec
from rollout_grpc.weights.store import WeightStore

Progress = Callable[[str], None]

# The rest is left to a staged update, to activations, and to a trainer on the same machine.
_CACHE_SHARE = 0.25
_MAX_DEFAULT_CACHE_TOKENS = 1 << 21
_UNSTATED_CONTEXT = 32_768


@dataclass(frozen=True)
class EngineParts:
    engine: Engine
    admission: Admission
    store: WeightStore
    dtype: DType
    description: str
    runner: str
    runner_reason: str
    accepts_images: bool


@dataclass(frozen=True)
class Hooks:
    """Where an engine that shares its machine or its model departs from a lone one."""

    load_options: Callable[[PreTrainedConfig], dict[str, Any]] = lambda _: {}
    """For `from_pretrained`. If there are any, they place the weights."""
    store: Callable[[PreTrainedModel], WeightStore] = WeightStore
    runner: Callable[[Runner], Runner] = lambda runner: runner
    memory_share: float = 1.0
    overlap: Callable[[torch.device], bool] = lambda device: device.type == "cuda"
    """Whether to plan a step while the last one runs. A CPU has finished a step once launched."""


_ALONE = Hooks()


def build_engine(options: EngineOptions, progress: Progress, hooks: Hooks = _ALONE) -> EngineParts:
    """Call it on the thread that will run the engine, with gradients off.

    OpenMP keeps one team per calling thread, and a second team makes both sleep at every barrier.
    """
    torch.set_num_threads(options.threads or min(torch.get_num_threads(), usable_cores()))
    device = pick_device(options.device)
    if options.deterministic and device.type != "cpu":
        raise StartupError(f"--deterministic holds on a CPU only, and the device is {device}.")
    dtype = fast_dtype(device) if options.dtype is None else getattr(torch, options.dtype)
    served_dtype = DType(str(dtype).removeprefix("torch."))
    checkpoint = Checkpoint(options.model, trust_remote_code=options.trust_remote_code)
    context = _context_length(checkpoint.config, options)

    progress(f"Loading the weights as {served_dtype} on {device}")
    model = checkpoint.load_model(dtype, device, **hooks.load_options(checkpoint.config))
    if unused := checkpoint.unused_tensors:
        progress(f"The model has no use for some of the checkpoint's tensors: {first_few(unused)}")
    codec, images = load_preprocessors(checkpoint)
    if codec.tokenizer is None:
        progress(
            "The folder has no tokenizer: prompts must be token ids, and replies have no text."
        )
    if isinstance(images, str) and images != NO_VISION:
        progress(images)
    store = hooks.store(model)

    progress("Choosing kernels, and checking them against the model's own forward pass")
    config = RunnerConfig(
        runner=options.runner,
        context=context,
        max_step_tokens=options.max_step_tokens,
        portable=options.portable,
        deterministic=options.deterministic,
    )
    selected = select_runner(model, images, config, progress)
    runner = hooks.runner(selected.runner)
    can = runner.capabilities
    if options.deterministic and can.batch_invariant and not can.adapters_batch_invariant:
        runner = AdaptersApart(runner)
    room = int(free_memory(device) * _CACHE_SHARE * hooks.memory_share)
    scheduler = _scheduler(can, room, options, progress)
    capacity = scheduler.cache.capacity
    if capacity < context:
        if options.max_model_len:
            raise StartupError(
                f"--max-model-len is {context}, but the cache holds {capacity} tokens. "
                "Lower it, or raise --kv-cache-tokens."
            )
        progress(f"The context is {capacity} tokens, not {context}: that is all the cache holds.")
        context = capacity
    try:
        runner.allocate(capacity)
    except (MemoryError, RuntimeError) as error:
        raise StartupError(
            f"There is no room for a cache of {capacity} tokens. Lower --kv-cache-tokens."
        ) from error

    codec.max_model_len = context
    admission = Admission(
        codec,
        checkpoint.config.get_text_config(decoder=True).vocab_size,
        context,
        checkpoint.end_of_sequence_ids(model, codec.tokenizer),
        selected.images,
        selected.routing_refusal,
    )
    description = (
        f"{served_dtype} on {device}, {torch.get_num_threads()} threads; "
        f"{selected.name} runner, since {selected.reason}; {can.summary}; "
        f"context {context:,} tokens; cache up to {capacity:,} tokens "
        f"({capacity * can.bytes_per_token / 1e9:.2f} GB)"
    )
    return EngineParts(
        Engine(runner, scheduler, overlap=hooks.overlap(device)),
        admission,
        store,
        served_dtype,
        description,
        runner=selected.name,
        runner_reason=selected.reason,
        accepts_images=not isinstance(selected.images, str),
    )


def load_codec(options: EngineOptions) -> TextCodec:
    """For a router, whose engines are elsewhere. It reads no weights."""
    checkpoint = Checkpoint(options.model, trust_remote_code=options.trust_remote_code)
    return load_preprocessors(checkpoint)[0]


def _scheduler(
    can: Capabilities, room: int, options: EngineOptions, progress: Progress
) -> Scheduler[Job]:
    """One that keeps the cache within `room` bytes, unless the operator has set its size."""
    sequences = options.max_sequences
    if can.bytes_per_sequence * sequences > room // 2:
        sequences = max(1, room // 2 // can.bytes_per_sequence)
        progress(
            f"Memory holds the recurrent state of {sequences} sequences, so no more run at once."
        )
    affordable = (room - sequences * can.bytes_per_sequence) // can.bytes_per_token
    capacity = options.kv_cache_tokens or max(2, min(affordable, _MAX_DEFAULT_CACHE_TOKENS))
    alone = options.deterministic and not can.batch_invariant
    if alone:
        progress("No batch-invariant kernels fit here, so --deterministic runs one token per step.")
    step_tokens = options.max_step_tokens + (sequences if can.fixed_batches else 0)
    limits = Limits(
        sequences=sequences,
        step_tokens=1 if alone else step_tokens,
        step_logits=max(options.max_sequences, 128),
        chunked_prefill=can.chunked_prefill,
    )
    return Scheduler(CacheManager(capacity, share_prefixes=can.shares_prefixes), limits)


def _context_length(config: PreTrainedConfig, options: EngineOptions) -> int:
    limit = longest_context(config)
    if limit and options.max_model_len and options.max_model_len > limit:
        way_out = "Lower it, or extend the model with linear or yarn rope scaling in config.json."
        if has_dynamic_rope(config):
            way_out = (
                "Beyond them its dynamic rope scaling changes earlier positions with every token, "
                f"so no logprob would be that of a forward pass. {way_out}"
            )
        raise StartupError(
            f"--max-model-len is {options.max_model_len}, but the model has {limit} positions. "
            + way_out
        )
    return options.max_model_len or stated_context(config) or _UNSTATED_CONTEXT
