"""The tuned operators for a CUDA device. The start-up check adds each part that it confirms."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from rollout_grpc.model.lora import Lora
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cuda.graphs import DecodeGraphs
from rollout_grpc.ops.kv_cache import KVCache
from rollout_grpc.ops.operators import Operators
from rollout_grpc.ops.portable.attention import PortableAttention


class CudaOperators(Operators):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, PortableAttention(), "")
        self.graphs: DecodeGraphs | None = None

    def replay(
        self,
        batch: FlatBatch,
        cache: KVCache,
        loras: Sequence[Lora | None],
        future_tokens: torch.Tensor | None,
    ) -> torch.Tensor | None:
        return self.graphs.run(batch, cache, loras, future_tokens) if self.graphs else None

    def release(self) -> None:
        if self.graphs:
            self.graphs.release()

    def forget(self) -> None:
        """A staged update may have taken the memory that a capture lacked, and has now freed it."""
        if self.graphs and self.graphs.failure:
            self.graphs.release()
