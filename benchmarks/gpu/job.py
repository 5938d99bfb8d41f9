"""The shapes and the job. They use the standard library alone, for the sake of vLLM's Python."""

import random
from dataclasses import dataclass
from typing import Any

from benchmarks.workloads import Tokens

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def _qwen3(*sizes: int, **others: Any) -> dict[str, Any]:
    usual = {"head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960}
    return dict(zip(_SIZES.split(), sizes, strict=True)) | usual | others


SHAPES = {
    "0.6B": _qwen3(1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    "8B": _qwen3(4096, 12_288, 36, 32, 8, tie_word_embeddings=False),
    "tiny": _qwen3(64, 128, 2, 4, 2, head_dim=16, vocab_size=512, tie_word_embeddings=True),
}


@dataclass(frozen=True)
class Job:
    """Groups of samples. A group shares a prompt, and each sample adds `own` tokens to it."""

    shape: str
    folder: str
    device: str
    contexts: list[int]
    groups: int = 32
    samples: int = 8
    own: int = 512

    @property
    def sequences(self) -> int:
        return self.groups * self.samples

    def tokens(self, count: int, seed: object) -> Tokens:
        return random.Random(str(seed)).choices(range(SHAPES[self.shape]["vocab_size"]), k=count)

    def prompts(self, context: int) -> list[Tokens]:
        """One for each group."""
        return [self.tokens(context - self.own, (context, group)) for group in range(self.groups)]

    def warm_up(self) -> list[Tokens]:
        return [self.tokens(self.own, group) for group in range(self.groups)]

    def cache_tokens(self, context: int) -> int:
        return self.groups * (context - self.own) + self.sequences * self.own

    def bytes_read(self, context: int) -> int:
        """The least that all the decode steps read, in bfloat16: a shared prompt once a step."""
        shape = SHAPES[self.shape]
        width, mlp, layers, heads, key_heads = (shape[size] for size in _SIZES.split())
        layer = width * (2 * (heads + key_heads) * shape["head_dim"] + 3 * mlp)
        weights = layers * layer + width * shape["vocab_size"]
        mean_tokens = self.cache_tokens(context) - self.sequences * self.own // 2
        cache = mean_tokens * layers * 2 * key_heads * shape["head_dim"]
        return int(2 * self.own * (weights + cache))
