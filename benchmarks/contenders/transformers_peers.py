"""transformers' `generate`, and its continuous batching."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.contenders.base import Contender, Setup
from benchmarks.workloads import SCORE_K, SCORE_START, Completion, Job, Tokens


def load(setup: Setup) -> Any:
    torch.set_num_threads(setup.threads)
    torch.set_grad_enabled(False)
    model: Any = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
    return model.to(setup.device)


class Generate(Contender):
    """One batch, whose cache is carried from turn to turn. Scoring is a plain forward pass."""

    def __init__(self, setup: Setup) -> None:
        self._model = load(setup)
        self._cache = None

    def run(self, job: Job) -> tuple[float, list[Completion]]:
        try:
            return super().run(job)
        finally:
            self._cache = None

    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        tokens = torch.tensor(prompts, device=self._model.device)
        output = self._model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            past_key_values=self._cache,
            max_new_tokens=max(job.lengths),
            output_scores=True,
            return_dict_in_generate=True,
        )
        self._cache = output.past_key_values
        sampled = output.sequences[:, tokens.shape[1] :]
        steps = zip(output.scores, sampled.T, strict=True)
        logprobs = torch.cat([s.log_softmax(-1).gather(1, t[:, None]) for s, t in steps], dim=1)
        rows = zip(prompts, sampled.tolist(), logprobs.tolist(), job.lengths, strict=True)
        return [Completion(prompt, ids[:n], values[:n]) for prompt, ids, values, n in rows]

    def score(self, sequences: list[Tokens]) -> list[Completion]:
        tokens = torch.tensor(sequences, device=self._model.device)
        targets = tokens[:, SCORE_START:]
        output = self._model(tokens[:, :-1], logits_to_keep=targets.shape[1], use_cache=False)
        table = output.logits.log_softmax(-1)
        table.topk(SCORE_K).values.tolist()
        rows = zip(sequences, table.gather(2, targets[..., None])[..., 0].tolist(), strict=True)
        return [Completion(s[:SCORE_START], s[SCORE_START:], values) for s, values in rows]


class ContinuousBatching(Contender):
    def __init__(self, setup: Setup, page_size: str, max_batch_tokens: str, requests: str) -> None:
        """Its attention costs the square of the batch, so a CPU does best with few `requests`."""
        config = ContinuousBatchingConfig(
            page_size=int(page_size),
            num_blocks=49_152 // int(page_size),
            max_batch_tokens=int(max_batch_tokens),
            max_requests_per_batch=int(requests),
            return_logprobs=True,
        )
        self._manager = load(setup).init_continuous_batching(continuous_batching_config=config)
        self._manager.start()
        self.note = f"pages of {page_size} tokens, steps of {max_batch_tokens}, {requests} requests"

    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        names = [
            self._manager.add_request(prompt, max_new_tokens=length, eos_token_id=-1)
            for prompt, length in zip(prompts, job.lengths, strict=True)
        ]
        results = {r.request_id: r for r in (self._manager.get_result(timeout=1800) for _ in names)}
        return [
            Completion(prompt, results[name].generated_tokens, results[name].logprobs)
            for prompt, name in zip(prompts, names, strict=True)
        ]
