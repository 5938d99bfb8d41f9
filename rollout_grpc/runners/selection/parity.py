"""Compares a runner's logits with those of the model's own forward pass."""

import logging
import random
from collections.abc import Callable
from contextlib import suppress

import torch
from transformers import PreTrainedModel

from rollout_grpc.core.errors import StartupError
from rollout_grpc.model.conventions import dtype_of
from rollout_grpc.model.loading import one_line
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
_FLOAT32_TOLERANCE = 2e-4
# For all the rows together. It allows for a few whose tokens rounding has sent to other experts.
_ROUGH_TOLERANCE = 0.15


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
        self._expected = _in_step_order(own)
        self._tolerance = _ROUGH_TOLERANCE if dtype == torch.float32 else self._own_rounding()
        """For the error of most rows."""
        self.failure = ""
        """Why the latest attempt failed."""

    def _own_rounding(self) -> float:
        """How far rounding takes this model's logits, and some more.

        It shows when the embeddings move by a rounding error, which changes all later roundings.
        """
        eps, generator = torch.finfo(self._dtype).eps, torch.Generator().manual_seed(0)

        def shake(_: object, __: object, embeddings: torch.Tensor) -> torch.Tensor:
            noise = torch.empty(embeddings.shape).uniform_(-eps, eps, generator=generator)
            return (embeddings * (1 + noise.to(embeddings.device))).to(embeddings.dtype)

        error = 0.0
        with (
            # No module of its own gives its embeddings as one tensor.
            suppress(NotImplementedError, AttributeError, StartupError),
            self._model.get_input_embeddings().register_forward_hook(shake),
        ):
            shaken = [_own_logits(self._model, sequence) for sequence in self._tokens]
            error = _usual_error(_in_step_order(shaken), self._expected)
        return 2 * error + eps if error else _ROUGH_TOLERANCE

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

    def attempt(
        self, build: Callable[[], Runner], slack: int = 1, *, rough: bool = False
    ) -> Runner | None:
        """The runner, if it can be built and reproduces the model.

        Unless the check is `rough`, in 16 bits it may err little more than the model itself does.
        """
        try:
            runner = build()
            runner.allocate(_SLOTS, len(_SEQUENCES))
            contexts = [Context(tokens) for tokens in self._tokens]
            logits = [
                runner.forward([self._span(*part) for part in step], [contexts[p[0]] for p in step])
                for step in _STEPS
            ]
            self.failure = self._difference(torch.cat(logits), slack, rough=rough)
        except Exception as error:  # A model called in a way it does not expect may raise anything.
            _log.debug("A runner failed the parity check.", exc_info=True)
            self.failure = f"{type(error).__name__}: {one_line(error)}"
        return None if self.failure else runner

    def _difference(self, logits: torch.Tensor, slack: int, *, rough: bool) -> str:
        if logits.shape != self._expected.shape:
            return f"their shape is {list(logits.shape)}, not {list(self._expected.shape)}"
        if not agree(logits, self._expected, self._dtype, slack):
            worst = float(_errors(logits, self._expected).max())
            return f"a row is off by {worst:.2g} of its size"
        if not rough and (usual := _usual_error(logits, self._expected)) > self._tolerance:
            return f"they are off by {usual:.2g}, and rounding explains {self._tolerance:.2g}"
        return ""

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
    tolerance = _FLOAT32_TOLERANCE if dtype == torch.float32 else _ROUGH_TOLERANCE
    return bool(error.norm() <= slack * tolerance * scale)


def _errors(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Of each row, relative to its size."""
    error = logits.float().clamp(min=_RULED_OUT) - expected.clamp(min=_RULED_OUT)
    sizes = expected.masked_fill(expected <= _RULED_OUT, 0).norm(dim=-1)
    errors: torch.Tensor = error.norm(dim=-1) / sizes.clamp(min=1e-30)
    return errors


def _usual_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Three rows of four err by no more."""
    return float(_errors(logits, expected).quantile(0.75))


def _in_step_order(logits: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([logits[i][a:b] for step in _STEPS for i, a, b in step])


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
