"""How large a request is, and how large a reply.

Queues, flow control and message splitting all measure with these, so a limit means the same for
one engine and behind replicas. A request is measured in bytes of memory. A reply is measured in
the numbers that it holds, each some 40 bytes as a Python object and 9 on the wire.
"""

from collections.abc import Iterator
from typing import NamedTuple

from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.core.scoring import ScoreRequest, Scores

BYTES_PER_TOKEN = 16
"""For each token of each sequence's copy of its prompt."""
NUMBERS_PER_PIECE = 32
"""What a `Sample` or a `Scores` costs when it is empty."""
_CHARACTERS_PER_TOKEN = 3
_ID_BYTES = 72  # A Python int, in a tuple and in a set.


class RequestSize(NamedTuple):
    sequences: int
    prompt_tokens: int
    """Of one sequence. For text that is still to be tokenised, an estimate."""
    nbytes: int


def request_size(request: GenerateRequest | ScoreRequest) -> RequestSize:
    other_bytes = sum(map(len, request.images))
    if isinstance(request, ScoreRequest):
        sequences, tokens = 1, len(request.token_ids)
    else:
        sequences, params = request.n, request.sampling
        tokens = len(request.prompt_token_ids) or request.characters // _CHARACTERS_PER_TOKEN
        texts = params.json_schema, params.regex, request.grammar.source if request.grammar else ""
        other_bytes += sum(map(len, (*texts, *params.stop, *params.bad_words, *params.choices)))
        id_lists = params.stop_token_ids, params.allowed_token_ids, params.logit_bias
        other_bytes += _ID_BYTES * sum(map(len, id_lists))
    return RequestSize(sequences, tokens, sequences * tokens * BYTES_PER_TOKEN + other_bytes)


def token_numbers(top_k: int = 0, mask: int = 0, others: int = 0) -> int:
    """One sampled token: its id, logprob and version, its `top_k` logprobs and its mask's ids."""
    return 3 + 2 * top_k + mask + others


def position_numbers(top_k: int = 0) -> int:
    """One scored position. Its two nested values cost about as much as 16 numbers."""
    return 16 + 2 * top_k


def routing_numbers(experts: int) -> int:
    """One position's routed experts, of which there are `experts` over all the layers."""
    return 8 + experts


def numbers_by_token(sample: Sample) -> list[int]:
    count, others = len(sample.token_ids), bool(sample.raw_logprobs) + bool(sample.entropies)
    if not (sample.top_logprobs or sample.sampling_masks):
        return [token_numbers(others=others)] * count
    tops = [len(top.token_ids) for top in sample.top_logprobs] or [0] * count
    masks = [len(mask) for mask in sample.sampling_masks] or [0] * count
    return [token_numbers(top, mask, others) for top, mask in zip(tops, masks, strict=True)]


def numbers_by_routed_position(sample: Sample) -> Iterator[int]:
    return (routing_numbers(sum(map(len, layers))) for layers in sample.routed_experts)


def numbers_by_scored_position(scores: Scores) -> Iterator[int]:
    return (position_numbers(len(position.top.token_ids)) for position in scores.positions)


def piece_numbers(piece: Sample | Scores) -> int:
    """A whole piece of a reply. Its text is small beside its tokens, and is left out."""
    if isinstance(piece, Scores):
        return NUMBERS_PER_PIECE + sum(numbers_by_scored_position(piece))
    numbers = NUMBERS_PER_PIECE + len(piece.prompt_token_ids) + sum(numbers_by_token(piece))
    return numbers + sum(numbers_by_routed_position(piece))
