"""The same job on transformers and on vLLM. Each imports only what it needs."""

import gc
import importlib
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu.job import Job
from benchmarks.gpu.report import BATCHING, GENERATE, VLLM, Record
from benchmarks.workloads import Tokens

Sample = Callable[[list[Tokens], int], int]
"""Samples so many tokens after each prompt, and returns how many there were in all."""


def generate(job: Job, record: Record) -> None:
    """It is spared the logprobs, since it would keep every step's logits for them."""
    model = _load(job)

    def sample(prompts: list[Tokens], tokens: int) -> int:
        ids = torch.tensor(prompts, device=job.device)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)
        return int(output[:, ids.shape[1] :].cpu().numel())

    _measure(GENERATE, sample, job, record)


def batching(job: Job, record: Record) -> None:
    from transformers import ContinuousBatchingConfig

    model = _load(job)
    # On a GPU it sizes its cache and its steps by the free memory.
    sizes: Any = {"num_blocks": 64, "max_batch_tokens": 256} if job.device == "cpu" else {}
    manager: Any = None

    def sample(prompts: list[Tokens], tokens: int) -> int:
        nonlocal manager
        if manager is None:
            config = ContinuousBatchingConfig(return_logprobs=True, **sizes)
            manager = model.init_continuous_batching(continuous_batching_config=config)
            manager.start()
        for prompt in prompts:
            manager.add_request(prompt, max_new_tokens=tokens, eos_token_id=-1)
        results = [manager.get_result(timeout=1800) for _ in prompts]
        if failed := [result for result in results if not result or result.error]:
            # It runs on a thread, from which only the text of an error comes back.
            error = str(failed[0] and failed[0].error)
            manager.stop(hard_stop=True)
            manager = None
            raise (torch.OutOfMemoryError if "memory" in error.lower() else RuntimeError)(error)
        return sum(len(result.logprobs) for result in results)

    _measure(BATCHING, sample, job, record)


def vllm(job: Job, record: Record) -> None:
    from benchmarks.contenders.vllm_peer import ENVIRONMENT

    os.environ.update(ENVIRONMENT)
    module = importlib.import_module("vllm")
    engine = module.LLM(
        job.folder,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        max_model_len=max(job.contexts),
        max_num_seqs=job.sequences,
        generation_config="vllm",
    )

    def sample(prompts: list[Tokens], tokens: int) -> int:
        params = module.SamplingParams(
            max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.generate(requests, params, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    _measure(VLLM, sample, job, record)


def _load(job: Job) -> Any:
    from transformers import AutoModelForCausalLM, GenerationConfig

    model: Any = AutoModelForCausalLM.from_pretrained(job.folder, dtype=torch.bfloat16)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
    return model.to(job.device)


def _measure(name: str, sample: Sample, job: Job, record: Record) -> None:
    """Halves the batch until it fits. The job's batches are all alike, so one of them is timed."""
    batch = job.sequences

    def first_batch(prompts: list[Tokens]) -> list[Tokens]:
        return [prompt for prompt in prompts for _ in range(job.samples)][:batch]

    for context in job.contexts:
        while True:
            try:
                sample(first_batch(job.warm_up()), 8)
                prompts, began = first_batch(job.prompts(context)), time.perf_counter()
                done = sample(prompts, job.own)
                break
            except torch.OutOfMemoryError:
                if batch == 1:
                    raise
            batch //= 2
            gc.collect()
            torch.cuda.empty_cache()
        note = f"batches of {batch}" if batch < job.sequences else ""
        record(name, context, done / (time.perf_counter() - began), note)
