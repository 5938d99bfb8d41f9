"""Chooses the sampler for a device. A tuned one must first reproduce the portable one."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.model.devices import marker, raise_if_gpu_lost, to_device
from rollout_grpc.model.loading import one_line
from rollout_grpc.sampling.logits import NO_TOP
from rollout_grpc.sampling.processors import RepetitionPenalty
from rollout_grpc.sampling.randomness import random_stream, uniforms
from rollout_grpc.sampling.sampler import NO_MASK, SampledTokens, Sampler, SampleSettings, Sampling

_log = logging.getLogger(__name__)

_TRIALS = (
    # These two take more steps, in which the penalty must remember their tokens.
    SamplingParams(temperature=0, repetition_penalty=1.5),
    SamplingParams(temperature=0.7, repetition_penalty=0.8),
    SamplingParams(top_k=5, top_p=0.8),
    SamplingParams(temperature=3, top_p=0.9),
    SamplingParams(temperature=1.3, min_p=0.02),
)
_LIKELY_TOKENS = 3000
_TOLERANCE = 2e-5


def select_sampler(
    device: torch.device, vocab_size: int, max_rows: int, *, portable: bool
) -> Sampler:
    if device.type != "cuda":
        return Sampling
    if not portable:
        try:
            from rollout_grpc.sampling.cuda import CudaSampler  # It imports Triton.

            sampler = CudaSampler(max_rows)
            reason = next(_differences(sampler, device, vocab_size), None)
            if reason is None:
                return sampler
        except Exception as error:  # Triton's compiler and its driver share no base class.
            reason = f"{type(error).__name__}: {one_line(error)}"
            try:
                raise_if_gpu_lost()
            except RuntimeError:
                raise StartupError(
                    f"The sampler's check has left the GPU unusable ({reason}). Try --portable."
                ) from error
        _log.warning("Leaving out the Triton sampler: %s", reason)
    return partial(Sampling, shortlists=False)


@torch.inference_mode()
def _differences(sampler: Sampler, device: torch.device, vocab_size: int) -> Iterator[str]:
    """At the model's own vocabulary size, so that the kernels tried are those that will serve."""
    # The likely tokens have the same logits in any large vocabulary, no two of them alike, and the
    # rest weigh nothing. So it is not left to chance whether rounding can move a cut.
    random = np.random.default_rng(0)
    values = np.full(vocab_size, -100, np.float32)
    values[:_LIKELY_TOKENS] = 12 - 2 * np.log1p(np.arange(min(vocab_size, _LIKELY_TOKENS)))
    logits = np.stack([random.permutation(values) for _ in _TRIALS])
    settings = []
    for params, row in zip(_TRIALS, logits, strict=True):
        penalty = RepetitionPenalty(params.repetition_penalty, np.argsort(-row)[1::2].tolist())
        settings.append(SampleSettings(params, [penalty] * (penalty.factor != 1), 4, True))

    for step, rows in enumerate((len(_TRIALS), 2, 2)):
        numbers = uniforms([random_stream(0, row) for row in range(rows)], [step] * rows)
        right = Sampling(torch.tensor(logits[:rows]), settings[:rows], numbers).read()
        sampling = sampler(to_device(logits[:rows].copy(), device), settings[:rows], numbers)
        marker(device)()
        got = sampling.read()
        for row, each in enumerate(settings[:rows]):
            for (name, mine), theirs in zip(
                _parts(got, row).items(), _parts(right, row).values(), strict=True
            ):
                if len(mine) != len(theirs) or not np.allclose(mine, theirs, 0, _TOLERANCE):
                    yield (
                        f"its {name} came to {_brief(mine)}, and the portable sampler's to "
                        f"{_brief(theirs)}, under {each.params}"
                    )
            for processor in each.processors:
                processor.advance(right.token_ids[row])


def _parts(sampled: SampledTokens, row: int) -> dict[str, list[float]]:
    top = sampled.tops.get(row, NO_TOP)
    return {
        "token": [sampled.token_ids[row]],
        "logprob": [sampled.logprobs[row]],
        "candidate set": sampled.masks.get(row, NO_MASK).tolist(),
        "top tokens": top.token_ids.tolist(),
        "top logprobs": top.logprobs.tolist(),
    }


def _brief(values: list[float]) -> str:
    return str(values) if len(values) <= 4 else f"{len(values)} tokens from {values[:4]} on"
