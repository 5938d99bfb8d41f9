"""Builds an engine from the operator's options."""

import sys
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
from rollout_grpc.model.devices import fast_dtype, free_memory, pick_device, use_device
from rollout_grpc.model.loading import Checkpoint
from rollout_grpc.model.side_files import read_side_files
from rollout_grpc.multimodal.loading import load_preprocessors
from rollout_grpc.runners.interface import Capabilities, Runner
from rollout_grpc.runners.selection.select import RunnerConfig, select_runner
from rollout_grpc.sampling.selection import select_sampler
from rollout_grpc.scheduling.cache_manager import CacheManager
from rollout_grpc.scheduling.hybrid_cache_manager import HybridCacheManager
from rollout_grpc.scheduling.scheduler import Limits, Scheduler
from rollout_grpc.speculation.estimates import StepCost
from rollout_grpc.tokenization.tokenizer import TextCodec
from rollout_grpc.weights.store import WeightStore

Progress = Callable[[str], None]

# The rest is left to a staged update, to activations, and to a trainer on the same machine.
_CACHE_SHARE = 0.25
_MAX_CACHE_TOKENS = 1 << 21
_UNSTATED_CONTEXT = 32_768
# A GPU needs thousands of rows to be kept busy. On a CPU so many would hold up decoding.
_GPU_STEP_TOKENS, _STEP_TOKENS = 8192, 512
# A first guess at how many rows double the time of a decode step.
_GPU_CHEAP_ROWS, _CHEAP_ROWS = 256, 12
# What a step holds at its peak, generously: copies of its hidden states, and of its logits.
_HIDDEN_COPIES, _LOGITS_COPIES = 24, 6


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
    side_files: dict[str, bytes]


@dataclass(frozen=True)
class Hooks:
    """Where an engine that shares its machine or its model departs from a lone one."""

    load_options: Callable[[PreTrainedConfig], dict[str, Any]] = lambda _: {}
    """For `from_pretrained`. If there are any, they place the weights."""
    store: Callable[[PreTrainedModel], WeightStore] = WeightStore
    model: Callable[[PreTrainedModel], PreTrainedModel] = lambda model: model
    """Gives the model that the runner calls, which shares its weights with the store's."""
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
    device = use_device(pick_device(options.device))
    on_gpu = device.type == "cuda"
    step_tokens = options.max_step_tokens or (_GPU_STEP_TOKENS if on_gpu else _STEP_TOKENS)
    if options.gpu_memory_utilization and not on_gpu:
        raise StartupError(
            f"--gpu-memory-utilization is for a CUDA device, and the device is {device}. "
            "Size the cache with --kv-cache-tokens."
        )
    if options.deterministic and device.type != "cpu":
        raise StartupError(f"--deterministic holds on a CPU only, and the device is {device}.")
    dtype = fast_dtype(device) if options.dtype is None else getattr(torch, options.dtype)
    served_dtype = DType(str(dtype).removeprefix("torch."))
    checkpoint = _checkpoint(options)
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
    if checkpoint.has_vision and images is None:
        progress(codec.image_refusal)
    store = hooks.store(model)

    progress("Choosing kernels, and checking them against the model's own forward pass")
    config = RunnerConfig(
        runner=options.runner,
        context=context,
        max_sequences=options.max_sequences,
        max_step_tokens=step_tokens,
        portable=options.portable,
        deterministic=options.deterministic,
    )
    selected = select_runner(hooks.model(model), images, config, progress)
    runner = hooks.runner(selected.runner)
    can = runner.capabilities
    text_config = checkpoint.config.get_text_config(decoder=True)
    sampler = select_sampler(
        device, text_config.vocab_size, _step_logits(options), portable=options.portable
    )
    if utilization := options.gpu_memory_utilization:
        activations = step_tokens * text_config.hidden_size * dtype.itemsize * _HIDDEN_COPIES
        logits = _step_logits(options) * text_config.vocab_size * 4 * _LOGITS_COPIES
        room = _room_on_gpu(device, utilization, hooks.memory_share, activations + logits)
    else:
        room = int(free_memory(device) * _CACHE_SHARE * hooks.memory_share)
    scheduler = _scheduler(can, room, step_tokens, options, progress)
    size_flag = "--gpu-memory-utilization" if utilization else "--kv-cache-tokens"
    capacity = scheduler.cache.capacity
    if capacity < context:
        if options.max_model_len:
            raise StartupError(
                f"--max-model-len is {context}, but the cache holds {capacity} tokens. "
                f"Lower it, or raise {size_flag}."
            )
        progress(f"The context is {capacity} tokens, not {context}: that is all the cache holds.")
        context = capacity
    try:
        runner.allocate(capacity, scheduler.cache.states)
    except (MemoryError, RuntimeError) as error:
        raise StartupError(
            f"There is no room for a cache of {capacity} tokens. Lower {size_flag}."
        ) from error

    codec.max_model_len = context
    admission = Admission(
        codec,
        text_config.vocab_size,
        context,
        checkpoint.end_of_sequence_ids(model, codec.tokenizer),
        selected.images,
        selected.image_refusal or codec.image_refusal,
        selected.routing_refusal,
    )
    admission.grammars.index_vocabulary()
    cost, speculation = _speculation(options, can, scheduler.limits, on_gpu=on_gpu)
    description = (
        f"{served_dtype} on {device}, {torch.get_num_threads()} threads; "
        f"{selected.name} runner, since {selected.reason}; {can.summary}"
        f"{' (this path has not run on a GPU)' if on_gpu else ''}; "
        f"speculation {speculation}; context {context:,} tokens; cache up to {capacity:,} tokens "
        f"({capacity * can.bytes_per_token / 1e9:.2f} GB)"
    )
    if on_gpu and not (utilization or options.kv_cache_tokens) and capacity < _MAX_CACHE_TOKENS:
        description += (
            ", a quarter of free memory: on a GPU that no trainer shares, raise it with "
            "--gpu-memory-utilization 0.9"
        )
    return EngineParts(
        Engine(runner, scheduler, sampler, cost, overlap=hooks.overlap(device)),
        admission,
        store,
        served_dtype,
        description,
        runner=selected.name,
        runner_reason=selected.reason,
        accepts_images=selected.images is not None,
        side_files=read_side_files(checkpoint, codec.tokenizer, served_dtype),
    )


def load_codec(options: EngineOptions) -> TextCodec:
    """For a router, whose engines are elsewhere. It reads no weights."""
    checkpoint = _checkpoint(options)
    return load_preprocessors(checkpoint)[0]


def _checkpoint(options: EngineOptions) -> Checkpoint:
    return Checkpoint(
        options.model,
        revision=options.revision,
        chat_template=options.chat_template,
        trust_remote_code=options.trust_remote_code,
    )


def _room_on_gpu(device: torch.device, utilization: float, share: float, step_bytes: int) -> int:
    """The bytes that `utilization` of this engine's `share` of the GPU leaves for the cache."""
    free, total = free_memory(device), torch.cuda.mem_get_info(device)[1]
    allowed, held = int(total * share * utilization), torch.cuda.memory_reserved(device)
    asked = f"--gpu-memory-utilization is {utilization:g}, or {allowed / 1e9:.1f} GB of {device}"
    if allowed > held + free:
        raise StartupError(
            f"{asked}, but only {(held + free) / 1e9:.1f} GB is free for this server. "
            "Lower it, or choose another GPU."
        )
    if allowed <= held + step_bytes:
        raise StartupError(
            f"{asked}, which leaves nothing for the cache: the model takes {held / 1e9:.1f} GB, "
            f"and a step {step_bytes / 1e9:.1f} GB. Raise it, or lower --max-step-tokens."
        )
    return allowed - held - step_bytes


def _speculation(
    options: EngineOptions, can: Capabilities, limits: Limits, *, on_gpu: bool
) -> tuple[StepCost | None, str]:
    """What sizes the drafts, if there are to be any, and words for the start-up line."""
    if options.speculation == "off":
        return None, "off"
    if can.pools_states:
        return None, "off, since a recurrent state cannot be cut back"
    if not can.takes_drafts:
        return None, "off, since this runner's cache cannot be cut back"
    if limits.step_tokens == 1:
        return None, "off, since a step holds one token"
    return StepCost(_GPU_CHEAP_ROWS if on_gpu else _CHEAP_ROWS), "on"


def _step_logits(options: EngineOptions) -> int:
    return max(options.max_sequences, 128)


def _scheduler(
    can: Capabilities, room: int, step_tokens: int, options: EngineOptions, progress: Progress
) -> Scheduler[Job]:
    """One that keeps the cache within `room` bytes, unless the operator has set its size."""
    hybrid = can.pools_states
    # Recurrent states get at most half of the room, and snapshots at least a third of that.
    states = room // 2 // can.bytes_per_sequence if can.bytes_per_sequence else sys.maxsize
    sequences = min(options.max_sequences, max(1, states * 2 // 3 if hybrid else states))
    snapshots = max(0, min(2 * sequences, states - sequences)) if hybrid else 0
    if sequences < options.max_sequences:
        progress(
            f"Memory holds the recurrent state of {sequences} sequences, so no more run at once."
        )
    if hybrid:
        size = snapshots * can.bytes_per_sequence / 1e9
        progress(f"The prefix cache keeps up to {snapshots} recurrent states ({size:.2f} GB).")
    affordable = (room - (sequences + snapshots) * can.bytes_per_sequence) // can.bytes_per_token
    capacity = options.kv_cache_tokens or max(2, min(affordable, _MAX_CACHE_TOKENS))
    alone = options.deterministic and not can.batch_invariant
    if alone:
        progress("No batch-invariant kernels fit here, so --deterministic runs one token per step.")
    step_tokens += sequences if can.fixed_batches else 0
    limits = Limits(
        sequences=sequences,
        step_tokens=1 if alone else step_tokens,
        step_logits=_step_logits(options),
        chunked_prefill=can.chunked_prefill,
    )
    if hybrid:
        return Scheduler(HybridCacheManager(capacity, sequences, snapshots), limits)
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
