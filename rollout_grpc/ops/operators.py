"""The one object through which a runner reaches a device's operators."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from rollout_grpc.model.lora import Lora, adapted
from rollout_grpc.ops.attention import AttentionBackend
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.kv_cache import KVCache
from rollout_grpc.ops.recurrence import Recurrence


class Operators:
    """Attention, products and LoRA for one model, for as long as it is served.

    As it stands it leaves the model's modules alone. A device's subclass puts faster ones in their
    place, and the start-up check takes them out again if they do not reproduce the model.
    """

    def __init__(self, model: PreTrainedModel, attention: AttentionBackend, summary: str) -> None:
        self.attention, self.summary = attention, summary
        self.recurrence = Recurrence()
        self.batch_invariant = False
        """A token's logits are the same bits in every batch, with or without an adapter."""
        self._modules = dict(model.named_modules())
        self._replaced: list[nn.Module] = []

    @contextmanager
    def step(self, batch: FlatBatch, cache: KVCache) -> Iterator[None]:
        """Within the block, the model can be called once on the batch."""
        cache.assign(batch)
        self.attention.prepare(batch, cache)
        try:
            yield
        finally:
            self.attention.finish()

    def replay(
        self,
        batch: FlatBatch,
        cache: KVCache,
        loras: Sequence[Lora | None],
        future_tokens: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """Runs a whole step from a recording and gives its logits, if it has one for the batch."""
        return None

    def release(self) -> None:
        """The cache is about to be replaced. Frees whatever is kept from step to step."""

    def adapted(
        self, rows: Mapping[Lora, torch.Tensor | slice], row_count: int | None = None
    ) -> AbstractContextManager[None]:
        """Within the block, each adapter acts on its rows."""
        return adapted(self._modules, rows, row_count)

    def forget(self) -> None:
        """The weights may have changed, so no later step may read what was made from them."""

    def replace_forward(self, module: nn.Module, forward: Callable[..., object]) -> None:
        module.forward = forward
        self._replaced.append(module)

    def uninstall(self) -> None:
        """Gives the model its own modules back."""
        while self._replaced:
            del self._replaced.pop().forward
