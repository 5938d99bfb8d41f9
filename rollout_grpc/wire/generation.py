"""`Generate` on the wire."""

from collections.abc import Iterator

from rollout_grpc.core.generation import (
    ChatMessage,
    FinishReason,
    GenerateRequest,
    Sample,
    SamplingParams,
    TopLogprobs,
)
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.pieces import PIECE_NUMBERS, spans

_REASON_NUMBERS = {r: pb.FinishReason.Value(f"FINISH_REASON_{r.name}") for r in FinishReason}
_REASONS = {number: reason for reason, number in _REASON_NUMBERS.items()}


def generate_request_to_message(request: GenerateRequest) -> pb.GenerateRequest:
    sampling = request.sampling
    return pb.GenerateRequest(
        prompt_token_ids=request.prompt_token_ids,
        prompt=request.prompt,
        messages=[pb.ChatMessage(role=m.role, content=m.content) for m in request.messages],
        sampling=pb.SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            seed=sampling.seed,
            stop_token_ids=sampling.stop_token_ids,
            stop=sampling.stop,
            ignore_eos=sampling.ignore_eos,
        ),
        n=request.n,
        top_logprobs=request.top_logprobs,
        return_sampling_mask=request.return_sampling_mask,
        min_policy_version=request.min_policy_version,
        stream=request.stream,
    )


def generate_request_from_message(message: pb.GenerateRequest) -> GenerateRequest:
    # ListFields leaves out what is unset, so the neutral defaults are stated in one place.
    sampling = {field.name: value for field, value in message.sampling.ListFields()}
    sampling["stop_token_ids"] = tuple(message.sampling.stop_token_ids)
    sampling["stop"] = tuple(message.sampling.stop)
    return GenerateRequest(
        prompt_token_ids=tuple(message.prompt_token_ids[:]),
        prompt=message.prompt,
        messages=tuple(ChatMessage(m.role, m.content) for m in message.messages),
        sampling=SamplingParams(**sampling),
        n=message.n if message.HasField("n") else 1,
        top_logprobs=message.top_logprobs,
        return_sampling_mask=message.return_sampling_mask,
        min_policy_version=message.min_policy_version,
        stream=message.stream,
    )


def sample_to_messages(sample: Sample) -> Iterator[pb.GenerateResponse]:
    """One message, or several for a large sample. The text and the ending come last."""
    sizes = [3] * len(sample.token_ids)
    for position, top in enumerate(sample.top_logprobs):
        sizes[position] += 2 * len(top.token_ids)
    for position, mask in enumerate(sample.sampling_masks):
        sizes[position] += len(mask)
    *earlier, last = spans(sizes)
    for span in earlier:
        yield _tokens_to_message(sample, span)

    message = _tokens_to_message(sample, last)
    message.text = sample.text[:PIECE_NUMBERS]
    for start in range(PIECE_NUMBERS, len(sample.text), PIECE_NUMBERS):
        yield message
        text = sample.text[start : start + PIECE_NUMBERS]
        message = pb.GenerateResponse(index=sample.index, text=text)
    if sample.finish_reason is not None:
        message.finish_reason = _REASON_NUMBERS[sample.finish_reason]
    message.prompt_tokens = sample.prompt_tokens
    message.cached_prompt_tokens = sample.cached_prompt_tokens
    yield message


def _tokens_to_message(sample: Sample, span: slice) -> pb.GenerateResponse:
    message = pb.GenerateResponse(
        index=sample.index,
        token_ids=sample.token_ids[span],
        logprobs=sample.logprobs[span],
        policy_versions=sample.policy_versions[span],
    )
    for top in sample.top_logprobs[span]:
        message.top_logprobs.add(token_ids=top.token_ids, logprobs=top.logprobs)
    for mask in sample.sampling_masks[span]:
        message.sampling_masks.add(token_ids=mask)
    return message


def sample_from_message(message: pb.GenerateResponse) -> Sample:
    # Slicing copies a repeated field in one native call; iterating over it is several times slower.
    return Sample(
        index=message.index,
        token_ids=tuple(message.token_ids[:]),
        logprobs=tuple(message.logprobs[:]),
        policy_versions=tuple(message.policy_versions[:]),
        top_logprobs=tuple(map(top_logprobs_from_message, message.top_logprobs[:])),
        sampling_masks=tuple(tuple(mask.token_ids[:]) for mask in message.sampling_masks[:]),
        text=message.text,
        finish_reason=_REASONS.get(message.finish_reason),
        prompt_tokens=message.prompt_tokens,
        cached_prompt_tokens=message.cached_prompt_tokens,
    )


def top_logprobs_from_message(message: pb.TopLogprobs) -> TopLogprobs:
    return TopLogprobs(tuple(message.token_ids[:]), tuple(message.logprobs[:]))
