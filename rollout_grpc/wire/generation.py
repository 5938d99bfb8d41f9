"""`Generate` on the wire."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from itertools import chain
from typing import Any

from google.protobuf.message import Message

from rollout_grpc.core.generation import (
    ChatMessage,
    FinishReason,
    GenerateRequest,
    Sample,
    SamplingParams,
    ToolCall,
    TopLogprobs,
)
from rollout_grpc.core.limits import check_lengths
from rollout_grpc.core.sizes import numbers_by_routed_position, numbers_by_token
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.pieces import even_spans, spans

_Write = Callable[[pb.GenerateResponse, Sample, slice], None]

_REASON_NUMBERS = {r: pb.FinishReason.Value(f"FINISH_REASON_{r.name}") for r in FinishReason}
_REASONS = {number: reason for reason, number in _REASON_NUMBERS.items()}
_SAMPLING_FIELDS = tuple(pb.SamplingParams.DESCRIPTOR.fields_by_name)
_PLAIN_FIELDS = set(pb.GenerateRequest.DESCRIPTOR.fields_by_name) - {"messages", "sampling"}


def sampling_to_message(params: SamplingParams) -> pb.SamplingParams:
    fields: dict[str, Any] = {name: getattr(params, name) for name in _SAMPLING_FIELDS}
    fields["logit_bias"] = dict(params.logit_bias)
    return pb.SamplingParams(**fields)


def sampling_from_message(message: pb.SamplingParams) -> SamplingParams:
    check_lengths(message)
    fields = _set_fields(message)
    fields["logit_bias"] = tuple(sorted(message.logit_bias.items()))
    return SamplingParams(**fields)


def generate_request_to_message(request: GenerateRequest) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        messages=map(_chat_to_message, request.messages),
        sampling=sampling_to_message(request.sampling),
        **{name: getattr(request, name) for name in _PLAIN_FIELDS},
    )


def generate_request_from_message(message: pb.GenerateRequest) -> GenerateRequest:
    check_lengths(message)
    request = _set_fields(message)
    request["sampling"] = sampling_from_message(message.sampling)
    request["messages"] = tuple(map(_chat_from_message, message.messages))
    return GenerateRequest(**request)


def _set_fields(message: Message) -> dict[str, Any]:
    """It leaves out what is unset, so the neutral defaults are stated in one place."""
    return {
        field.name: tuple(value[:]) if isinstance(value, MutableSequence) else value
        for field, value in message.ListFields()
    }


def _chat_to_message(message: ChatMessage) -> pb.ChatMessage:
    return pb.ChatMessage(
        role=message.role,
        content=message.content,
        image_count=message.image_count,
        parts=[
            pb.ContentPart(image=True) if text is None else pb.ContentPart(text=text)
            for text in message.parts
        ],
        reasoning=message.reasoning,
        tool_calls=map(_call_to_message, message.tool_calls),
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _chat_from_message(message: pb.ChatMessage) -> ChatMessage:
    return ChatMessage(
        message.role,
        message.content,
        message.image_count,
        tuple(None if part.image else part.text for part in message.parts),
        message.reasoning,
        tuple(map(_call_from_message, message.tool_calls)),
        message.tool_call_id,
        message.name,
    )


def _call_to_message(call: ToolCall) -> pb.ToolCall:
    return pb.ToolCall(name=call.name, arguments=call.arguments, id=call.id)


def _call_from_message(message: pb.ToolCall) -> ToolCall:
    return ToolCall(message.name, message.arguments, message.id)


def sample_to_messages(sample: Sample) -> Iterator[pb.GenerateResponse]:
    """One message, or several for a large sample. The text and the ending come last."""
    message = pb.GenerateResponse(index=sample.index)
    # Each field is cut by itself, and a message holds at most one part of each.
    for write, parts in (
        (_write_prompt, even_spans(len(sample.prompt_token_ids))),
        (_write_experts, spans(numbers_by_routed_position(sample))),
        (_write_tokens, spans(numbers_by_token(sample))),
        (_write_text, even_spans(len(sample.text))),
        *(_parsed_parts(sample) if sample.content is not None else ()),
    ):
        for span in parts:
            if span.start:
                yield message
                message = pb.GenerateResponse(index=sample.index)
            write(message, sample, span)
    if sample.content is not None:
        message.content += ""  # Even an empty one says that the reply was parsed.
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
    if sample.raw_logprobs or sample.entropies:
        message.raw_logprobs.extend(sample.raw_logprobs[span])
        message.entropies.extend(sample.entropies[span])
    for top in sample.top_logprobs[span]:
        message.top_logprobs.add(token_ids=top.token_ids, logprobs=top.logprobs)
    for mask in sample.sampling_masks[span]:
        message.sampling_masks.add(token_ids=mask)


def _write_text(message: pb.GenerateResponse, sample: Sample, span: slice) -> None:
    message.text = sample.text[span]


def _parsed_parts(sample: Sample) -> list[tuple[_Write, Iterable[slice]]]:
    return [
        (_write_content, even_spans(len(sample.content or ""))),
        (_write_reasoning, even_spans(len(sample.reasoning))),
        (_write_calls, spans([len(c.name) + len(c.arguments) for c in sample.tool_calls])),
    ]


def _write_content(message: pb.GenerateResponse, sample: Sample, span: slice) -> None:
    message.content = (sample.content or "")[span]


def _write_reasoning(message: pb.GenerateResponse, sample: Sample, span: slice) -> None:
    message.reasoning = sample.reasoning[span]


def _write_calls(message: pb.GenerateResponse, sample: Sample, span: slice) -> None:
    message.tool_calls.extend(map(_call_to_message, sample.tool_calls[span]))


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
        raw_logprobs=tuple(message.raw_logprobs[:]),
        entropies=tuple(message.entropies[:]),
        content=message.content if message.HasField("content") else None,
        reasoning=message.reasoning,
        tool_calls=tuple(map(_call_from_message, message.tool_calls[:])),
    )


def _experts_by_layer(message: pb.RoutedExperts) -> tuple[tuple[int, ...], ...]:
    experts = iter(message.experts[:])
    return tuple(zip(*[experts] * message.experts_per_layer, strict=True))


def top_logprobs_from_message(message: pb.TopLogprobs) -> TopLogprobs:
    return TopLogprobs(tuple(message.token_ids[:]), tuple(message.logprobs[:]))
