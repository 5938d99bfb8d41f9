"""Builds an engine from the operator's options."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.weights import DType
from rollout_grpc.engine.admission import Admission
from rollout_grpc.engine.engine import Engine
from rollout_grpc.engine.jobs import Job
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.model.cache import free_memory
from rollout_grpc.model.devices import fast_dtype, pick_device
from rollout_grpc.model.loading import Checkpoint, end_of_sequence_ids
from rollout_grpc.model.selection import check_config, choose_runner
from rollout_grpc.model.text import TextCodec
from rollout_grpc.scheduling.scheduler import Scheduler
from rollout_grpc.scheduling.slots import SlotPool
from rollout_grpc.weights.store import WeightStore

# The rest is left to a staged update, to activations, and to a trainer on the same machine.
_CACHE_SHARE = 0.25
_MAX_DEFAULT_CACHE_TOKENS = 1 << 21


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    admission: Admission
    store: WeightStore
    dtype: DType
    description: str
    runner: str = "flat"
    runner_reason: str = ""
    accepts_images: bool = False


def assemble(options: EngineOptions, progress: Callable[[str], None]) -> Assembly:
    """Call it on the thread that will run the engine, with gradients off.

    OpenMP keeps one team per calling thread, and a second team makes both sleep at every barrier.
    """
    if options.threads is not None:
        torch.set_num_threads(options.threads)
    device = pick_device(options.device)
    if options.deterministic and device.type != "cpu":
        raise StartupError(f"--deterministic holds on a CPU only, and the device is {device}.")
    dtype = fast_dtype(device) if options.dtype is None else getattr(torch, options.dtype)
    served_dtype = DType(str(dtype).removeprefix("torch."))
    checkpoint = Checkpoint(options.model)
    check_config(checkpoint.config)
    context = _context_length(checkpoint.config, options)

    progress(f"Loading the weights as {served_dtype} on {device}")
    model = checkpoint.load_model(dtype, device)
    tokenizer = checkpoint.load_tokenizer()
    if tokenizer is None:
        progress(
            "The folder has no tokenizer: prompts must be token ids, and replies have no text."
        )
    store = WeightStore(model)

    progress("Choosing kernels, and checking them against the model's own forward pass")
    runner = choose_runner(
        model, portable=options.portable, deterministic=options.deterministic, progress=progress
    )
    affordable = int(free_memory(device) * _CACHE_SHARE) // runner.bytes_per_token
    capacity = options.kv_cache_tokens or max(2, min(affordable, _MAX_DEFAULT_CACHE_TOKENS))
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

    alone = options.deterministic and not runner.batch_invariant
    if alone:
        progress("No batch-invariant kernels fit here, so --deterministic runs one token per step.")
    scheduler: Scheduler[Job] = Scheduler(
        SlotPool(capacity),
        max_sequences=options.max_sequences,
        max_step_tokens=1 if alone else options.max_step_tokens,
        max_step_logits=max(options.max_sequences, 128),
    )
    admission = Admission(
        TextCodec(tokenizer),
        checkpoint.config.get_text_config().vocab_size,
        context,
        end_of_sequence_ids(model, tokenizer),
    )
    description = (
        f"{served_dtype} on {device}, {torch.get_num_threads()} threads; {runner.summary}; "
        f"context {context:,} tokens; cache up to {capacity:,} tokens "
        f"({capacity * runner.bytes_per_token / 1e9:.2f} GB)"
    )
    return Assembly(Engine(runner, scheduler), admission, store, served_dtype, description)


def _context_length(config: PreTrainedConfig, options: EngineOptions) -> int:
    limit: int = config.get_text_config().max_position_embeddings
    if options.max_model_len and options.max_model_len > limit:
        raise StartupError(
            f"--max-model-len is {options.max_model_len}, but the model has {limit} positions."
        )
    return options.max_model_len or limit
