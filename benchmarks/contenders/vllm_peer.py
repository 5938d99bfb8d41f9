"""vLLM on CPU, compiled, with prefix caching. It runs in an environment of its own."""

import importlib
import os

from benchmarks.contenders.base import Contender, Setup
from benchmarks.workloads import SCORE_K, SCORE_START, Completion, Job, Tokens

ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Vllm(Contender):
    def __init__(self, setup: Setup) -> None:
        os.environ.update(ENVIRONMENT)
        self._vllm = importlib.import_module("vllm")
        self._engine = self._vllm.LLM(
            setup.model,
            dtype="float32",
            block_size=32,
            enable_prefix_caching=True,
            enforce_eager=False,
            max_model_len=2048,
            generation_config="vllm",
        )
        self.note = f"version {self._vllm.__version__}, compiled"

    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        params = [
            self._vllm.SamplingParams(max_tokens=n, ignore_eos=True, logprobs=0, detokenize=False)
            for n in job.lengths
        ]
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        samples = [r.outputs[0] for r in self._engine.generate(requests, params, use_tqdm=False)]
        return [
            Completion(
                prompt,
                list(sample.token_ids),
                [t[i].logprob for t, i in zip(sample.logprobs, sample.token_ids, strict=True)],
            )
            for prompt, sample in zip(prompts, samples, strict=True)
        ]

    def score(self, sequences: list[Tokens]) -> list[Completion]:
        params = self._vllm.SamplingParams(max_tokens=1, prompt_logprobs=SCORE_K, detokenize=False)
        requests = [{"prompt_token_ids": sequence} for sequence in sequences]
        results = self._engine.generate(requests, params, use_tqdm=False)
        return [
            Completion(
                tokens[:SCORE_START],
                tokens[SCORE_START:],
                [r.prompt_logprobs[i][tokens[i]].logprob for i in range(SCORE_START, len(tokens))],
            )
            for tokens, r in zip(sequences, results, strict=True)
        ]
