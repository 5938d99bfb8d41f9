"""`Generate` on the wire."""

from collections.abc import Iterator
from itertools import chain

from rollout_grpc.core.generation import (
    ChatMessage,
    FinishReason,
    GenerateRequest,
    Sample,
    SamplingParams,
    TopLogprobs,
)
from rollout_grpc.core.limits import check_lengths
from rollout_grpc.core.sizes import numbers_by_routed_position, numbers_by_token
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.pieces import even_spans, spans

_REASON_NUMBERS = {r: pb.FinishReason.Value(f"FINISH_REASON_{r.name}") for r in FinishReason}
_REASONS = {number: reason for reason, number in _REASON_NUMBERS.items()}


def generate_request_to_message(request: GenerateRequest) -> pb.GenerateRequest:
    sampling = request.sampling
    return pb.GenerateRequest(
        prompt_token_ids=request.prompt_token_ids,
        prompt=request.prompt,
        messages=[
            pb.ChatMessage(role=m.role, content=m.content, image_count=m.image_count)
            for m in request.messages
        ],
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
        adapter=request.adapter,
        images=request.images,
        return_prompt_token_ids=request.return_prompt_token_ids,
        return_routed_experts=request.return_routed_experts,
        request_id=request.request_id,
    )


def generate_request_from_message(message: pb.GenerateRequest) -> GenerateRequest:
    check_lengths(message)
    check_lengths(message.sampling)
    # ListFields leaves out what is unset, so the neutral defaults are stated in one place.
    sampling = {field.name: value for field, value in message.sampling.ListFields()}
    sampling["stop_token_ids"] = tuple(message.sampling.stop_token_ids)
    sampling["stop"] = tuple(message.sampling.stop)
    return GenerateRequest(
        prompt_token_ids=tuple(message.prompt_token_ids[:]),
        prompt=message.prompt,
        messages=tuple(ChatMessage(m.role, m.content, m.image_count) for m in message.messages),
        sampling=SamplingParams(**sampling),
        n=message.n if message.HasField("n") else 1,
        top_logprobs=message.top_logprobs,
        return_sampling_mask=message.return_sampling_mask,
        min_policy_version=message.min_policy_version,
        stream=message.stream,
        adapter=message.adapter,
        images=tuple(message.images),
        return_prompt_token_ids=message.return_prompt_token_ids,
        return_routed_experts=message.return_routed_experts,
        request_id=message.request_id,
    )


def sample_to_messages(sample: Sample) -> Iterator[pb.GenerateResponse]:
    """One message, or several for a large sample. The text and the ending come last."""
    message = pb.GenerateResponse(index=sample.index)
    # Each field is cut by itself, and a message holds at most one part of each.
    for write, parts in (
        (_write_prompt, even_spans(len(sample.prompt_token_ids))),
        (_write_experts, spans(numbers_by_routed_position(sample))),
        (_write_tokens, spans(numbers_by_token(sample))),
        (_write_text, even_spans(len(sample.text))),
    ):
        for span in parts:
            if span.start:
                yield message
                message = pb.GenerateResponse(index=sample.index)
            write(message, sample, span)
    if sample.finish_reason is not None:
        message.finish_reason = _REASON_NUMBERS[sample.finish_reason]
    message.prompt_tokens = sample.prompt_tokens
    message.cached_prompt_tokens = sample.cached_prompt_tokens
    yield message


def _write_prompt(message: pb.GenerateResponse, sample: Sample, span: slice) -> None:
    message.prompt_token_ids.extend(sample.prompt_token_ids[span])


def _write_experts(message: pb.GenerateResponse, sample: Sample, span: slice) -> None:
    for layers in sample.routed_experts[span]:
        message.routed_experts.add(
            experts=chain.from_iterable(layers), experts_per_layer=len(layers[0]) if layers else 0
        )


def _write_tokens(message: pb.GenerateResponse, sample: Sample, span: slice) -> None:
    message.token_ids.extend(sample.token_ids[span])
    message.logprobs.extend(sample.logprobs[span])
    message.policy_versions.extend(sample.policy_versions[span])
    for top in sample.top_logprobs[span]:
        message.top_logprobs.add(token_ids=top.token_ids, logprobs=top.logprobs)
    for mask in sample.sampling_masks[span]:
        message.sampling_masks.add(token_ids=mask)


def _write_text(message: pb.GenerateResponse, sample: Sample, span: slice) -> None:
    message.text = sample.text[span]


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
        prompt_token_ids=tuple(message.prompt_token_ids[:]),
        routed_experts=tuple(map(_experts_by_layer, message.routed_experts[:])),
    )


def _experts_by_layer(message: pb.RoutedExperts) -> tuple[tuple[int, ...], ...]:
    experts = iter(message.experts[:])
    return tuple(zip(*[experts] * message.experts_per_layer, strict=True))


def top_logprobs_from_message(message: pb.TopLogprobs) -> TopLogprobs:
    return TopLogprobs(tuple(message.token_ids[:]), tuple(message.logprobs[:]))
