"""The model's own distribution at a sample's temperature, as a trainer's forward pass has it."""

from collections.abc import Sequence

import numpy as np
import torch

from rollout_grpc.model.devices import to_device, to_host
from rollout_grpc.sampling.logits import row_sums, temper

_WEIGHTLESS = -1e4
"""A score whose weight is 0 in float32, and whose product with that is not NaN."""


class RawDistribution:
    """Of some rows of a step. Make it before their logits are edited."""

    def __init__(
        self, logits: torch.Tensor, rows: list[int], temperatures: Sequence[float]
    ) -> None:
        self._rows, self._where = rows, to_device(np.array(rows, np.int64), logits.device)
        self._scores = logits.index_select(0, self._where)
        given = np.array(temperatures, float)
        temper(self._scores, given + (given == 0))

    def measure(self, token_ids: torch.Tensor, *, entropy: bool) -> None:
        """Queues the work for the step's tokens, of which there is one for each of its rows."""
        scores = self._scores
        del self._scores  # The step may stay in flight, and this is as large as its logits.
        own, weights = scores.gather(1, token_ids[self._where][:, None]), scores.exp()
        total = row_sums(weights)
        mean = row_sums(weights.mul_(scores.clamp_(min=_WEIGHTLESS))) / total if entropy else total
        self._results = to_host(torch.cat([own - total.log(), total.log() - mean], 1))

    def read(self) -> dict[int, list[float]]:
        """By row, the token's logprob and any entropy. Once the device is done."""
        return dict(zip(self._rows, self._results.tolist(), strict=True))
