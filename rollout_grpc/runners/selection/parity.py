"""Compares a runner's logits with those of the model's own forward pass."""

import logging
import random
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from rollout_grpc.core.errors import StartupError
from rollout_grpc.model.conventions import dtype_of
from rollout_grpc.runners.interface import Context, Runner
from rollout_grpc.scheduling.plan import Span

_log = logging.getLogger(__name__)

# Each sequence's slots. The second shares the first three tokens of the first.
_SEQUENCES = [[*range(8)], [0, 1, 2, *range(8, 13)], [*range(13, 19)], [*range(19, 22)]]
# Per step, (sequence, start, stop): ragged prompts, single tokens, a gap, and a further chunk.
_STEPS = [
    [(0, 0, 5), (1, 0, 4), (2, 0, 4), (3, 0, 1)],
    [(0, 5, 6), (1, 4, 5), (2, 4, 5), (3, 1, 2)],
    [(0, 6, 7), (2, 5, 6), (3, 2, 3)],
    [(0, 7, 8), (1, 5, 8)],
]
_SLOTS = 22
# Some models rule tokens out with the lowest number that there is.
_RULED_OUT = -1e4


class NotCausalError(StartupError):
    pass


class ParityCheck:
    """Make it before a runner has changed the model. It refuses a model that nothing can serve."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        text = model.config.get_text_config(decoder=True)
        generator = torch.Generator().manual_seed(0)
        tokens: list[int] = torch.randint(text.vocab_size, (_SLOTS,), generator=generator).tolist()
        # Some models count positions without their padding token, which can be sampled too.
        padding = getattr(text, "pad_token_id", None)
        if isinstance(padding, int) and 0 <= padding < text.vocab_size:
            tokens[14] = padding
        self._tokens = [[tokens[slot] for slot in slots] for slots in _SEQUENCES]
        own = [_own_logits(model, sequence) for sequence in self._tokens]
        self._model, self._dtype = model, dtype
        self._require_same(own[0][:3], own[1][:3])
        self._expected = torch.cat([own[i][a:b] for step in _STEPS for i, a, b in step])

    def require_causal(self, length: int) -> None:
        """Refuses a model that looks ahead in a sequence of this length."""
        known = [token for sequence in self._tokens for token in sequence]
        tokens = random.Random(0).choices(known, k=max(2, length))
        start, whole = (
            _own_logits(self._model, tokens[:stop]) for stop in (len(tokens) // 2, None)
        )
        self._require_same(start, whole[: len(start)])

    def _require_same(self, logits: torch.Tensor, with_other_end: torch.Tensor) -> None:
        if not agree(logits, with_other_end, self._dtype):
            raise NotCausalError(
                f"This {self._model.config.model_type!r} model is not a causal language model: "
                "its logits at one position depend on the tokens after it."
            )

    def attempt(self, build: Callable[[], Runner], slack: int = 1) -> Runner | None:
        """The runner, if it can be built and reproduces the model."""
        try:
            runner = build()
            runner.allocate(_SLOTS)
            contexts = [Context(tokens) for tokens in self._tokens]
            logits = [
                runner.forward([self._span(*part) for part in step], [contexts[p[0]] for p in step])
                for step in _STEPS
            ]
            return runner if agree(torch.cat(logits), self._expected, self._dtype, slack) else None
        except Exception:  # A model that is called in a way it does not expect may raise anything.
            _log.debug("A runner failed the parity check.", exc_info=True)
            return None

    def _span(self, sequence: int, start: int, stop: int) -> Span:
        slots, token_ids = _SEQUENCES[sequence][:stop], self._tokens[sequence][start:stop]
        span = Span.of(token_ids, slots, row=sequence, start=start)
        span.writes -= 3 if (sequence, start) == (1, 0) else 0
        return span


def agree(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, slack: int = 1) -> bool:
    """Whether they differ by no more than rounding in `dtype` explains."""
    if logits.shape != expected.shape:
        return False
    error = logits.float().clamp(min=_RULED_OUT) - expected.float().clamp(min=_RULED_OUT)
    scale = expected[expected > _RULED_OUT].float().norm()
    return bool(error.norm() <= slack * (2e-4 if dtype == torch.float32 else 0.15) * scale)


def _own_logits(model: PreTrainedModel, token_ids: list[int]) -> torch.Tensor:
    try:
        tokens = torch.tensor([token_ids], device=model.device)
        logits: torch.Tensor = model(input_ids=tokens, use_cache=False).logits
    except Exception as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise StartupError(
            f"The model cannot run on token ids alone in {dtype_of(model)}: {reason}"
        ) from error
    if logits.shape[:-1] != tokens.shape:
        raise StartupError("The model does not give one row of logits for each token.")
    if not logits.amax(-1).isfinite().all():
        raise StartupError(
            f"The model's own forward pass gives NaN or infinite logits in {dtype_of(model)}. "
            "Check the checkpoint, or try --dtype float32."
        )
    return logits[0].float()
