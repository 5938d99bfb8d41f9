"""Episodes on the wire."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.episodes import (
    DEFAULT_IDLE_SECONDS,
    Branch,
    BranchReason,
    EpisodeRecord,
    EpisodeRequest,
    RecordedTurn,
)
from rollout_grpc.core.errors import InvalidRequestError, ServerError
from rollout_grpc.core.generation import Sample
from rollout_grpc.v1 import episodes_pb2 as pb
from rollout_grpc.v1 import rollout_pb2
from rollout_grpc.wire.generation import (
    sample_from_message,
    sample_to_messages,
    sampling_from_message,
    sampling_to_message,
)

_IMAGE_BYTES = 1 << 20
_SAMPLING_FIELDS = frozenset(rollout_pb2.SamplingParams.DESCRIPTOR.fields_by_name)
_PLAIN_FIELDS = set(pb.OpenEpisodeRequest.DESCRIPTOR.fields_by_name) - {"sampling", "overridden"}
_REASON_NUMBERS = {r: pb.BranchReason.Value(f"BRANCH_REASON_{r.name}") for r in BranchReason}
_REASONS = {number: reason for reason, number in _REASON_NUMBERS.items()}


def episode_request_to_message(request: EpisodeRequest) -> pb.OpenEpisodeRequest:
    sampling = sampling_to_message(request.sampling)
    for name in _SAMPLING_FIELDS - request.overridden:
        sampling.ClearField(name)  # type: ignore[arg-type]
    return pb.OpenEpisodeRequest(
        sampling=sampling,
        overridden=sorted(request.overridden),
        **{name: getattr(request, name) for name in _PLAIN_FIELDS},
    )


def episode_request_from_message(message: pb.OpenEpisodeRequest) -> EpisodeRequest:
    if unknown := set(message.overridden) - _SAMPLING_FIELDS:
        raise InvalidRequestError(
            f"overridden names {quoted(min(unknown))}, which is no field of sampling.", "overridden"
        )
    fields = {name: getattr(message, name) for name in _PLAIN_FIELDS}
    if not message.HasField("idle_seconds"):
        fields["idle_seconds"] = DEFAULT_IDLE_SECONDS
    given = (field.name for field, _ in message.sampling.ListFields())
    return EpisodeRequest(
        sampling=sampling_from_message(message.sampling),
        overridden=frozenset([*message.overridden, *given]),
        **fields,
    )


def record_to_messages(
    turns: Iterable[RecordedTurn], unfinished_samples: int, errors: Iterable[str]
) -> Iterator[pb.CloseEpisodeResponse]:
    for turn in turns:
        yield pb.CloseEpisodeResponse(turn=_turn_to_message(turn))
        for image in turn.images:
            for at in range(0, len(image), _IMAGE_BYTES):
                yield pb.CloseEpisodeResponse(image_data=image[at : at + _IMAGE_BYTES])
        for piece in sample_to_messages(turn.sample):
            yield pb.CloseEpisodeResponse(piece=piece)
    summary = pb.EpisodeSummary(unfinished_samples=unfinished_samples, errors=errors)
    yield pb.CloseEpisodeResponse(summary=summary)


def record_from_messages(
    messages: list[pb.CloseEpisodeResponse], join: Callable[[Iterable[Sample]], tuple[Sample, ...]]
) -> EpisodeRecord:
    """`join` makes whole samples of pieces."""
    if not (messages and messages[-1].HasField("summary")):
        raise ServerError("The episode's record ended early. Close the episode again.")
    starts = [at for at, message in enumerate(messages) if message.HasField("turn")]
    turns = []
    for start, end in pairwise([*starts, len(messages)]):
        head, parts = messages[start].turn, messages[start + 1 : end]
        (sample,) = join(sample_from_message(p.piece) for p in parts if p.HasField("piece"))
        files = b"".join(part.image_data for part in parts)
        bounds = pairwise(accumulate(head.image_sizes, initial=0))
        turns.append(
            RecordedTurn(
                row=head.row,
                call=head.call,
                temperature=head.temperature,
                sample=sample,
                images=tuple(files[first:last] for first, last in bounds),
                branch=_branch_from_message(head.branch) if head.HasField("branch") else None,
            )
        )
    summary = messages[-1].summary
    return EpisodeRecord.of(turns, summary.unfinished_samples, summary.errors)


def _turn_to_message(turn: RecordedTurn) -> pb.RecordedTurn:
    return pb.RecordedTurn(
        row=turn.row,
        call=turn.call,
        temperature=turn.temperature,
        image_sizes=map(len, turn.images),
        branch=_branch_to_message(turn.branch) if turn.branch else None,
    )


def _branch_to_message(branch: Branch) -> pb.Branch:
    return pb.Branch(
        reason=_REASON_NUMBERS[branch.reason],
        row=branch.row,
        shared_messages=branch.shared_messages,
        shared_tokens=branch.shared_tokens,
    )


def _branch_from_message(message: pb.Branch) -> Branch:
    return Branch(
        reason=_REASONS[message.reason],
        row=message.row,
        shared_messages=message.shared_messages,
        shared_tokens=message.shared_tokens,
    )
