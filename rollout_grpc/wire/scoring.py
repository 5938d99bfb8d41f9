"""`ScoreTopK` on the wire."""

from collections.abc import Iterator

from rollout_grpc.core.limits import check_lengths
from rollout_grpc.core.scoring import ScoredPosition, ScoreRequest, Scores
from rollout_grpc.core.sizes import numbers_by_scored_position
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.generation import top_logprobs_from_message
from rollout_grpc.wire.pieces import spans


def score_request_to_message(request: ScoreRequest) -> pb.ScoreTopKRequest:
    return pb.ScoreTopKRequest(
        token_ids=request.token_ids,
        start=request.start,
        k=request.k,
        temperature=request.temperature,
        min_policy_version=request.min_policy_version,
        adapter=request.adapter,
        images=request.images,
        request_id=request.request_id,
    )


def score_request_from_message(message: pb.ScoreTopKRequest) -> ScoreRequest:
    check_lengths(message)
    return ScoreRequest(
        token_ids=tuple(message.token_ids[:]),
        start=message.start if message.HasField("start") else 1,
        k=message.k,
        temperature=message.temperature if message.HasField("temperature") else 1.0,
        min_policy_version=message.min_policy_version,
        adapter=message.adapter,
        images=tuple(message.images),
        request_id=message.request_id,
    )


def scores_to_messages(scores: Scores) -> Iterator[pb.ScoreTopKResponse]:
    for span in spans(numbers_by_scored_position(scores)):
        message = pb.ScoreTopKResponse(policy_version=scores.policy_version)
        for position in scores.positions[span]:
            top = message.positions.add(logprob=position.logprob, rank=position.rank).top
            top.token_ids.extend(position.top.token_ids)
            top.logprobs.extend(position.top.logprobs)
        yield message


def scores_from_message(message: pb.ScoreTopKResponse) -> Scores:
    positions = tuple(
        ScoredPosition(position.logprob, position.rank, top_logprobs_from_message(position.top))
        for position in message.positions
    )
    return Scores(positions, message.policy_version)
