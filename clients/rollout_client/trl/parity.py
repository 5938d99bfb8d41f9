"""The check, before any training, that the server and the trainer compute the same policy."""

import logging
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from rollout_client import RolloutClient
from rollout_grpc.core.errors import PreconditionError

logger = logging.getLogger(__name__)

_TEXT = (
    "A ferry leaves the harbour every 40 minutes, and the crossing takes a quarter of an hour. "
    "Maria reaches the pier at ten past nine, just after a boat has gone, so she buys a coffee and "
    "reads the timetable. If the first ferry left at 7:05, when does she step onto the island? "
    "The boats leave at 7:05, 7:45, 8:25, 9:05 and 9:45. She takes the last of these, and the "
    "crossing adds 15 minutes, so she steps onto the island at ten o'clock."
)
_MAX_TOKENS = 128
_FLOAT32_LIMIT = 0.02
_HALF_PRECISION_LIMIT = 0.15


@dataclass(frozen=True, slots=True)
class Probe:
    """Token sequences, with the server's logprobs from each one's second token on, end to end."""

    sequences: list[list[int]]
    logprobs: list[float]
    temperature: float
    server_dtype: str

    @classmethod
    def take(
        cls,
        client: RolloutClient,
        adapter: str,
        tokenizer: PreTrainedTokenizerBase,
        temperature: float,
    ) -> "Probe":
        info = client.info()
        text = list(tokenizer.encode(_TEXT))[: min(_MAX_TOKENS, info.max_model_len - 1)]
        # The second sequence branches off the first, as samples do in the trainer's packed rows.
        sequences = [text, text[: len(text) // 4] + text[len(text) // 2 :]]
        logprobs = [
            position.logprob
            for tokens in sequences
            for position in client.score_top_k(
                tokens, temperature=temperature, adapter=adapter, min_policy_version=1
            ).positions
        ]
        return cls(sequences, logprobs, temperature, info.dtype)

    def check(self, logprobs: torch.Tensor, dtype: str, limit: float | None) -> float:
        """Returns the mean gap to the trainer's `logprobs`, or raises if it is above the limit."""
        if limit is None:
            limit = (
                _FLOAT32_LIMIT if dtype == self.server_dtype == "float32" else _HALF_PRECISION_LIMIT
            )
            # Dividing the logits by a temperature scales their rounding errors too.
            limit /= min(self.temperature, 1.0)
        gap = (logprobs.float().cpu() - torch.tensor(self.logprobs)).abs().mean().item()
        if not gap <= limit:
            raise PreconditionError(
                f"On the same weights, the server's logprobs ({self.server_dtype}) and the "
                f"trainer's ({dtype}) differ by {gap:.3g} on average, and the limit is "
                f"{limit:.3g}. They are not running the same model: compare their configs, such as "
                "rotary settings and attention windows. To train anyway, raise max_logprob_gap."
            )
        logger.info("The server's and the trainer's logprobs differ by %.2g on average", gap)
        return gap
