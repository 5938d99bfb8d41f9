"""Checks a request against the served model, and turns it into jobs."""

import secrets
from dataclasses import dataclass

from rollout_grpc.core.checks import check_token_ids
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import GenerateRequest, Resumption
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.engine.jobs import SampleJob, ScoreJob
from rollout_grpc.engine.mailbox import Outbox
from rollout_grpc.model.text import TextCodec

MAX_SAMPLES = 4096


@dataclass(frozen=True)
class Admission:
    codec: TextCodec
    vocab_size: int
    max_model_len: int
    end_of_sequence_ids: frozenset[int]

    def sample_jobs(self, request: GenerateRequest, outbox: Outbox) -> list[SampleJob]:
        params = request.sampling
        if request.n > MAX_SAMPLES:
            raise InvalidRequestError(
                f"n is {request.n}, but one call takes at most {MAX_SAMPLES}. Make several calls."
            )
        self._check_count("top_logprobs", request.top_logprobs)
        check_token_ids("stop_token_ids", params.stop_token_ids, self.vocab_size)
        prompt = request.prompt_token_ids or self.codec.encode(request)
        if not prompt:
            raise InvalidRequestError("The prompt has 0 tokens, and needs at least 1.")
        if len(prompt) >= self.max_model_len:
            raise InvalidRequestError(
                f"The prompt has {len(prompt)} tokens, but the context holds {self.max_model_len}, "
                "completion included. Shorten it, or raise --max-model-len."
            )
        check_token_ids("The prompt", prompt, self.vocab_size)
        for completion in request.script:
            check_token_ids("The script", completion, self.vocab_size)

        stop_token_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_token_ids |= self.end_of_sequence_ids
        max_length = len(prompt) + (params.max_tokens or self.max_model_len)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        return [
            SampleJob(
                request,
                outbox,
                prompt=prompt,
                sample=sample,
                seed=seed,
                max_length=min(max_length, self.max_model_len),
                stop_token_ids=stop_token_ids,
                text=self.codec.stream(params.stop),
            )
            for sample in request.resume or map(Resumption, range(request.n))
        ]

    def score_job(self, request: ScoreRequest, outbox: Outbox) -> ScoreJob:
        if len(request.token_ids) > self.max_model_len:
            raise InvalidRequestError(
                f"token_ids has {len(request.token_ids)} tokens, but the context holds "
                f"{self.max_model_len}. Shorten it, or raise --max-model-len."
            )
        check_token_ids("token_ids", request.token_ids, self.vocab_size)
        self._check_count("k", request.k)
        return ScoreJob(request, outbox)

    def _check_count(self, name: str, count: int) -> None:
        if count > self.vocab_size:
            raise InvalidRequestError(
                f"{name} is {count}, but the vocabulary has only {self.vocab_size} tokens."
            )
