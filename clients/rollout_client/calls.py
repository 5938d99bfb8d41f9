"""What the blocking and the async client share: arguments to messages, and pieces to results."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import chain
from typing import Any, TypedDict

from rollout_client.images import Image, as_image_files
from rollout_client.options import JsonSchema, plain_options
from rollout_client.prompts import Prompt, TokenIds, as_text, as_token_ids, prompt_fields
from rollout_grpc.core.control import SleepLevel, check_lease
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import GenerateRequest, Sample, SamplingParams
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.generation import generate_request_to_message
from rollout_grpc.wire.scoring import score_request_to_message

Read = pb.GenerateRequest | pb.ScoreTopKRequest


class GenerateOptions(TypedDict, total=False):
    """The options of `generate` and `stream`. One that is left out, or None, is neutral."""

    n: int | None
    """The number of samples. Default 1."""
    max_tokens: int | None
    """Default: as many as the context has room for."""
    temperature: float | None
    """At 0 the most likely token is taken, and logprobs are those of temperature 1."""
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    """By token id, what is added to its logit."""
    bad_words: str | Sequence[str] | None
    allowed_token_ids: TokenIds | None
    json_schema: JsonSchema | None
    """A dict, JSON text, or a pydantic model's class. The completion follows it."""
    regex: str | None
    """The whole completion matches it."""
    choices: Sequence[str] | None
    """The completion is one of these."""
    min_tokens: int | None
    """Nothing stops a sample before it has so many tokens."""
    seed: int | None
    """A token's random numbers depend only on the seed, its sample's index and its position."""
    stop_token_ids: TokenIds | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    """Default True: the text leaves special tokens out."""
    include_stop_str_in_output: bool | None
    top_logprobs: int | None
    """Also return this many of the most likely tokens at each position."""
    return_sampling_mask: bool | None
    """Also return the tokens that survived the masks and truncation at each position."""
    return_raw_logprobs: bool | None
    """Also return the model's own logprobs at the temperature: no mask, penalty or truncation."""
    return_entropy: bool | None
    """Also return the entropy of that same distribution at each position."""
    min_policy_version: int | None
    """Wait, within the timeout, until the served policy is at least this version."""
    adapter: str | None
    """Sample through this LoRA adapter. Versions are then the adapter's."""
    images: Sequence[Image] | None
    """PIL images, or the bytes of PNG, JPEG or WebP files, in the order of their placeholders."""
    return_prompt_token_ids: bool | None
    """Also return the prompt as the model saw it, with the image placeholders expanded."""
    return_routed_experts: bool | None
    """Also return the experts that each position was routed to."""
    request_id: str | None
    """Your name for this call, for `abort`. Several calls may share one."""
    tools: Sequence[Mapping[str, Any]] | None
    """For a chat, as OpenAI's chat completions take them. So are the next two."""
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    """Variables for the chat template, such as `enable_thinking`."""
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    parse_reply: bool | None
    """Also return the reply as `content`, `reasoning` and `tool_calls`. `tools` implies it."""


_SAMPLING_OPTIONS = frozenset(field.name for field in fields(SamplingParams))
_CONCATENATED = tuple(field.name for field in fields(Sample) if field.default == ())


def generate_message(
    prompt: Prompt, options: GenerateOptions, *, stream: bool
) -> pb.GenerateRequest:
    if unknown := options.keys() - GenerateOptions.__optional_keys__:
        known = ", ".join(GenerateOptions.__annotations__)
        raise TypeError(f"There is no option {min(unknown)!r}. The options are {known}, timeout.")
    given = plain_options(options)
    sampling = SamplingParams(**{name: given.pop(name) for name in _SAMPLING_OPTIONS & set(given)})
    held = prompt_fields(prompt)
    inside, beside = as_image_files(held.pop("images", ())), as_image_files(given.pop("images", ()))
    if inside and beside:
        raise InvalidRequestError("Give images inside the messages or as `images`, not both.")
    return generate_request_to_message(
        GenerateRequest(**held, **given, images=inside or beside, sampling=sampling, stream=stream)
    )


def score_message(
    token_ids: TokenIds,
    k: int,
    start: int,
    temperature: float,
    min_policy_version: int,
    adapter: str | None,
    images: Sequence[Image] | None,
    request_id: str | None,
) -> pb.ScoreTopKRequest:
    request = ScoreRequest(
        token_ids=as_token_ids("token_ids", token_ids),
        k=k,
        start=start,
        temperature=temperature,
        min_policy_version=min_policy_version,
        adapter="" if adapter is None else as_text("adapter", adapter),
        images=() if images is None else as_image_files(images),
        request_id="" if request_id is None else as_text("request_id", request_id),
    )
    return score_request_to_message(request)


def pause_message(lease_seconds: float) -> pb.PauseRequest:
    check_lease(lease_seconds)
    return pb.PauseRequest(lease_seconds=lease_seconds)


def abort_message(request_id: str) -> pb.AbortRequest:
    if request_id is None or request_id == "":
        raise InvalidRequestError("request_id is empty. To end every request, use abort_all.")
    return pb.AbortRequest(request_id=as_text("request_id", request_id))


def sleep_message(level: int) -> pb.SleepRequest:
    if isinstance(level, bool) or level not in (SleepLevel.CACHE, SleepLevel.WEIGHTS):
        raise InvalidRequestError(
            f"level must be 1 (free the cache) or 2 (free the weights too), not {level!r}."
        )
    return pb.SleepRequest(level=pb.SleepLevel.ValueType(int(level)))


def unload_message(name: str) -> pb.UnloadAdapterRequest:
    return pb.UnloadAdapterRequest(name=as_text("name", name))


def join_samples(pieces: Iterable[Sample]) -> tuple[Sample, ...]:
    """Concatenates the pieces of a `stream` into whole samples, in the order of their index."""
    by_index: defaultdict[int, list[Sample]] = defaultdict(list)
    for piece in pieces:
        by_index[piece.index].append(piece)
    return tuple(_join_sample(by_index[index]) for index in sorted(by_index))


def _join_sample(pieces: list[Sample]) -> Sample:
    if len(pieces) == 1:
        return pieces[0]
    joined: dict[str, Any] = {
        name: tuple(chain.from_iterable(getattr(piece, name) for piece in pieces))
        for name in _CONCATENATED
    }
    for name in ("text", "reasoning", *["content"] * any(p.content is not None for p in pieces)):
        joined[name] = "".join(getattr(piece, name) or "" for piece in pieces)
    return replace(pieces[-1], **joined)


def join_scores(pieces: Sequence[Scores]) -> Scores:
    positions = chain.from_iterable(piece.positions for piece in pieces)
    return Scores(tuple(positions), pieces[0].policy_version)
