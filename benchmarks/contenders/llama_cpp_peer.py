"""llama.cpp, through its C interface, in float32. It runs in an environment of its own.

Its server sorts the vocabulary for each logprob, so this is a batching loop of our own: samples
decode together, and a prefix is computed once and shared by the cache's cells.
"""

import importlib
import json
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from benchmarks.contenders.base import Contender, Setup
from benchmarks.workloads import Completion, Job, Tokens

_SEQUENCES, _CACHE_TOKENS, _STEP_TOKENS = 32, 8192, 512
_FLOAT32, _NO_FLASH_ATTENTION = 0, 0


class LlamaCpp(Contender):
    def __init__(self, setup: Setup) -> None:
        self._c = c = importlib.import_module("llama_cpp")
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "model.gguf")
        self._vocab_size = _convert(Path(setup.model), path)
        c.llama_backend_init()
        model = c.llama_model_load_from_file(bytes(path), c.llama_model_default_params())
        params = c.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = _CACHE_TOKENS, _SEQUENCES, True
        params.n_batch, params.n_ubatch = _CACHE_TOKENS, _STEP_TOKENS
        params.n_threads = params.n_threads_batch = setup.threads
        params.type_k = params.type_v = _FLOAT32
        params.flash_attn_type = _NO_FLASH_ATTENTION
        self._context = c.llama_init_from_model(model, params)
        self._memory = c.llama_get_memory(self._context)
        self._batch = c.llama_batch_init(_CACHE_TOKENS, 0, _SEQUENCES)
        self._cached: list[Tokens] = []
        self._rng = np.random.default_rng(0)
        self.note = f"llama-cpp-python {c.__version__}"

    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        completions = [Completion(prompt, [], []) for prompt in prompts]
        self._prefill([prompt[:-1] for prompt in prompts])
        while running := [i for i, c in enumerate(completions) if len(c.logprobs) < job.lengths[i]]:
            rows = []
            for index in running:
                last = (completions[index].token_ids or prompts[index])[-1]
                rows.append((last, len(self._cached[index]), [index]))
                self._cached[index].append(last)
            self._decode(rows, logits=True)
            logits = self._c.llama_get_logits(self._context)
            drawn = self._draw(np.ctypeslib.as_array(logits, (len(rows), self._vocab_size)))
            for index, (token, logprob) in zip(running, drawn, strict=True):
                completions[index].token_ids.append(token)
                completions[index].logprobs.append(logprob)
        return completions

    def _prefill(self, prompts: list[Tokens]) -> None:
        pairs = list(zip(self._cached, prompts, strict=False))
        if len(pairs) != len(prompts) or any(old != new[: len(old)] for old, new in pairs):
            self._c.llama_memory_clear(self._memory, False)
            self._cached = [[] for _ in prompts]
        shared = [[_common_length(a, b) for b in prompts] for a in prompts]
        rows = []
        for index, prompt in enumerate(prompts):
            for position in range(
                max([len(self._cached[index]), *shared[index][:index]]), len(prompt)
            ):
                owners = [other for other, length in enumerate(shared[index]) if length > position]
                rows.append((prompt[position], position, owners))
        self._decode(rows, logits=False)
        self._cached = prompts

    def _decode(self, rows: list[tuple[int, int, list[int]]], *, logits: bool) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (token, position, owners) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, logits
            batch.n_seq_id[row] = len(owners)
            for place, owner in enumerate(owners):
                batch.seq_id[row][place] = owner
        if status := self._c.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")

    def _draw(self, logits: NDArray[np.float32]) -> list[tuple[int, float]]:
        weights = np.exp(logits - logits.max(1, keepdims=True))
        drawn = []
        for row, sums in zip(weights, weights.cumsum(1), strict=True):
            token = int(sums.searchsorted(sums[-1] * self._rng.random(dtype=np.float32)))
            drawn.append((token, float(np.log(row[token] / row.sum()))))
        return drawn


def _common_length(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _convert(folder: Path, path: Path) -> int:
    """Writes a Llama checkpoint as GGUF, with no tokenizer. Returns its vocabulary's size."""
    gguf = importlib.import_module("gguf")
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama":
        raise ValueError(f"Only a Llama is converted for llama.cpp, and this is {folder}.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its rotary pairs are neighbours.
            halves = weight.reshape(-1, 2, config["head_dim"] // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return int(config["vocab_size"])
