"""Checks a request against the served model, and turns it into jobs."""

import secrets
from dataclasses import dataclass
from functools import cached_property

from rollout_grpc.core.checks import check_token_ids
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import GenerateRequest, Resumption
from rollout_grpc.core.limits import check_group
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.engine.jobs import Prompt, SampleJob, ScoreJob
from rollout_grpc.engine.output_queue import Outbox
from rollout_grpc.multimodal.processing import ImageReader
from rollout_grpc.sampling.grammar import CompiledGrammar, GrammarCompiler
from rollout_grpc.sampling.processors import Processors
from rollout_grpc.tokenization.detokenizer import NO_CONTEXT, Detokenizer
from rollout_grpc.tokenization.tokenizer import TextCodec


@dataclass(frozen=True)
class Admission:
    codec: TextCodec
    vocab_size: int
    max_model_len: int
    end_of_sequence_ids: frozenset[int]
    images: ImageReader | None
    image_refusal: str
    """What a request with images is told if nothing reads them."""
    routing_refusal: str

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.codec, self.vocab_size, self.end_of_sequence_ids)

    def sample_jobs(
        self, request: GenerateRequest, outbox: Outbox, grammar: CompiledGrammar | None = None
    ) -> list[SampleJob]:
        """Waits for the request's grammar to compile, unless it is given."""
        params = request.sampling
        if grammar is None and (compiling := self.grammars.submit(request)):
            grammar = compiling.result()
        self._check_count("top_logprobs", request.top_logprobs)
        check_token_ids("stop_token_ids", params.stop_token_ids, self.vocab_size)
        check_token_ids("allowed_token_ids", params.allowed_token_ids, self.vocab_size)
        check_token_ids("logit_bias", [token for token, _ in params.logit_bias], self.vocab_size)
        if request.return_routed_experts and self.routing_refusal:
            raise InvalidRequestError(f"{self.routing_refusal} Leave return_routed_experts out.")
        prompt = self._prompt(request)
        length = len(prompt.token_ids)
        if not length:
            raise InvalidRequestError("The prompt has 0 tokens, and needs at least 1.")
        if length >= self.max_model_len:
            raise InvalidRequestError(
                f"The prompt has {length} tokens{_with_images(prompt)}, but the context holds "
                f"{self.max_model_len}, completion included. Shorten it, or raise --max-model-len."
            )
        if length + params.min_tokens > self.max_model_len:
            raise InvalidRequestError(
                f"min_tokens is {params.min_tokens}, but the prompt leaves room for only "
                f"{self.max_model_len - length}. Lower it, or raise --max-model-len.",
                "min_tokens",
            )
        check_group(request.n, length)
        check_token_ids("The prompt", prompt.token_ids, self.vocab_size)
        for completion in request.script:
            check_token_ids("The script", completion, self.vocab_size)
        if request.return_routed_experts:
            # Only the slots that such requests filled have their experts, so they keep apart.
            keys = {0: prompt.token_ids[0], **(prompt.cache_keys or {})}
            prompt = prompt._replace(cache_keys=keys | {0: ~keys[0]})

        stop_token_ids = frozenset(params.stop_token_ids) | self.codec.stop_token_ids(
            params.stop, skip_special_tokens=params.skip_special_tokens
        )
        if grammar or not params.ignore_eos:
            stop_token_ids |= self.end_of_sequence_ids
        max_length = length + (params.max_tokens or self.max_model_len)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        bad_words = self.codec.spellings(params.bad_words, self.vocab_size)
        processors = Processors(params, self.vocab_size, stop_token_ids, bad_words, grammar)
        vocabulary = self.codec.vocabulary_for(params, stop_token_ids)
        opens_turn = request.chat_reply or (request.messages and not request.continue_final_message)
        context = NO_CONTEXT if opens_turn else vocabulary.context(prompt.token_ids)
        prompt_key = prompt.key(request.adapter)
        return [
            SampleJob(
                request,
                outbox,
                prompt=prompt,
                prompt_key=prompt_key,
                sample=sample,
                seed=seed,
                max_length=min(max_length, self.max_model_len),
                stop_token_ids=stop_token_ids,
                text=Detokenizer.following(params, vocabulary, context),
                processors=processors.of(
                    prompt.token_ids,
                    sample.token_ids,
                    request.script[sample.index] if request.script else (),
                ),
            )
            for sample in request.resume or map(Resumption, range(request.n))
        ]

    def score_job(self, request: ScoreRequest, outbox: Outbox) -> ScoreJob:
        check_token_ids("token_ids", request.token_ids, self.vocab_size)
        self._check_count("k", request.k)
        prompt = Prompt(request.token_ids)
        if request.images:
            reader, start = self._reader(), request.first_start or request.start
            images = reader.read(request.images, self.max_model_len)
            try:
                head, placed = reader.expand(request.token_ids[:start], images)
            except InvalidRequestError as error:
                where = f"Images must stand before start, which is {start}."
                raise InvalidRequestError(f"{where} {error}") from None
            prompt = Prompt(head + request.token_ids[start:], placed, placed.cache_keys())
        if len(prompt.token_ids) > self.max_model_len:
            raise InvalidRequestError(
                f"token_ids has {len(prompt.token_ids)} tokens{_with_images(prompt)}, but the "
                f"context holds {self.max_model_len}. Shorten it, or raise --max-model-len."
            )
        return ScoreJob(request, outbox, prompt)

    def _prompt(self, request: GenerateRequest) -> Prompt:
        given = request.prompt_token_ids
        field = "prompt" if request.prompt else "messages"
        self.codec.check_fits(field, request.characters, self.max_model_len)
        if request.images:
            reader = self._reader()
            images = reader.read(request.images, self.max_model_len)
            token_ids = given or self.codec.encode(request, lambda t: reader.surround(t, images))
            token_ids, placed = reader.expand(token_ids, images, surround=bool(given))
            return Prompt(token_ids, placed, placed.cache_keys())
        token_ids = given or self.codec.encode(request)
        # Among ids it may be a token that the model sampled in an earlier turn.
        if not given and self.images and self.images.placeholder in token_ids:
            raise InvalidRequestError(
                f"The prompt has an image placeholder, {self.images.placeholder_text}, "
                "but the request has no images."
            )
        return Prompt(token_ids)

    def _reader(self) -> ImageReader:
        if self.images is None:
            raise InvalidRequestError(self.image_refusal)
        return self.images

    def _check_count(self, name: str, count: int) -> None:
        if count > self.vocab_size:
            raise InvalidRequestError(
                f"{name} is {count}, but the vocabulary has only {self.vocab_size} tokens."
            )


def _with_images(prompt: Prompt) -> str:
    return " with its images" if prompt.images else ""
