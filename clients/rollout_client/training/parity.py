"""The checks, before and during training, that the server and the trainer compute one policy."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedTokenizerBase

from rollout_client.training.link import ServerLink
from rollout_client.training.sampler import RetryingClient, run_watched
from rollout_client.weights.quantized import is_quantized
from rollout_client.weights.sharding import reshard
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
_MAX_INTERVAL = 64


class ParityCheck:
    """Every rank makes one and calls it, because a sharded model's forward pass needs them all.

    `logprobs` gives what a training step would compute for each sequence's tokens from the second
    on, laid end to end.
    """

    def __init__(
        self,
        link: ServerLink,
        model: torch.nn.Module,
        logprobs: Callable[[list[list[int]]], torch.Tensor],
        tokenizer: PreTrainedTokenizerBase,
        *,
        temperature: float,
        dtype: str,
        limit: float | None,
    ) -> None:
        self._link, self._model, self._logprobs = link, model, logprobs
        self._temperature = temperature
        info = link.ranks.on_main(lambda: link.server.wait())
        text = list(tokenizer.encode(_TEXT))[: min(_MAX_TOKENS, info.max_model_len - 1)]
        # The second sequence branches off the first, as samples do in the trainer's packed rows.
        self._sequences = [text, text[: len(text) // 4] + text[len(text) // 2 :]]
        self._sides = f"the server's logprobs ({info.dtype}) and the trainer's ({dtype})"
        exact = dtype == info.dtype == "float32" and not _has_rounding_layers(model)
        # Dividing the logits by a temperature scales their rounding errors too.
        default = (_FLOAT32_LIMIT if exact else _HALF_PRECISION_LIMIT) / min(temperature, 1.0)
        self._limit = default if limit is None else limit
        self._interval = 1

    def at_start(self, step: int) -> float:
        """Returns the mean gap, or raises if it is above the limit."""
        self._first_logprobs, self._first_gap = self._measure()
        self._next_step = step + 1
        if not self._first_gap <= self._limit:
            raise PreconditionError(
                f"On the same weights, {self._sides} differ by {self._first_gap:.3g} on average, "
                f"and the limit is {self._limit:.3g}. They are not running the same model: compare "
                "their configs, such as rotary settings and attention windows. To train anyway, "
                "raise max_logprob_gap."
            )
        logger.info("On average, %s differ by %.2g", self._sides, self._first_gap)
        return self._first_gap

    def after_sync(self, step: int) -> float | None:
        """Like `at_start`, but None if no check is due."""
        if step < self._next_step:
            return None
        logprobs, gap = self._measure()
        # A step in the warm-up, or on equal rewards, changes nothing and so proves nothing.
        if not torch.equal(logprobs, self._first_logprobs):
            self._interval = min(2 * self._interval, _MAX_INTERVAL)
        self._next_step = step + self._interval
        # Noise must not end a run that began near the limit, and it grows with the logits.
        sharpening = (logprobs.mean() / self._first_logprobs.mean()).item()
        limit = max(self._limit, 2 * self._first_gap) * max(1.0, sharpening)
        if not gap <= limit:
            raise PreconditionError(
                f"After step {step}, {self._sides} differ by {gap:.3g} on average. At the start it "
                f"was {self._first_gap:.3g}, and the limit is {limit:.3g}. {self._likely_cause()} "
                "To train anyway, raise max_logprob_gap."
            )
        return gap

    def _likely_cause(self) -> str:
        if self._link.adapter:
            return (
                "Only the adapter is sent, so the server misses any change to the base model. "
                "If something changes its weights, set merge_lora=True."
            )
        return (
            "The trainer computes with something that its weights do not hold, such as a hook, a "
            "changed config or an update too small for the server's dtype."
        )

    def _measure(self) -> tuple[torch.Tensor, float]:
        """Both are the main rank's, so that all ranks decide alike."""
        with _inference(self._model):
            computed = self._logprobs(self._sequences).float().tolist()
        ours, theirs = self._link.ranks.on_main(lambda: (computed, self._served_logprobs()))
        logprobs = torch.tensor(ours)
        return logprobs, (logprobs - torch.tensor(theirs)).abs().mean().item()

    def _served_logprobs(self) -> list[float]:
        link = self._link
        client, version = RetryingClient(link.target(), math.inf), link.version

        async def score() -> list[float]:
            logprobs: list[float] = []
            async with client:
                for tokens in self._sequences:
                    scores = await client.score(tokens, 1, 0, self._temperature, version)
                    logprobs += (position.logprob for position in scores.positions)
            return logprobs

        return run_watched(score(), link.watchdog())


def plain_logprobs(
    model: torch.nn.Module, device: torch.device, sequences: list[list[int]]
) -> torch.Tensor:
    """For a `ParityCheck` at temperature 1, if training makes an ordinary forward pass."""
    rows = []
    for tokens in sequences:
        ids = torch.tensor([tokens], device=device)
        logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
        rows.append(torch.log_softmax(logits.float(), dim=-1).gather(1, ids.T[1:])[:, 0])
    return torch.cat(rows)


@contextmanager
def _inference(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        # A compiled model would be compiled once more, for this one pass.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        reshard(model)
        for module, training in modes:
            module.training = training


def _has_rounding_layers(model: torch.nn.Module) -> bool:
    """A quantised layer may compute in 16 or 8 bits, whatever the model's dtype."""
    layers = filter(is_quantized, model.modules())
    return any(getattr(layer, "compute_dtype", None) != torch.float32 for layer in layers)
