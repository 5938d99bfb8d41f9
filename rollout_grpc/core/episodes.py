"""What a caller asks of an episode, and the training rows that come back."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

from rollout_grpc.core import limits
from rollout_grpc.core.checks import check_count, check_real
from rollout_grpc.core.generation import FinishReason, Sample, SamplingParams, TopLogprobs

DEFAULT_IDLE_SECONDS = 3600.0
MAX_IDLE_SECONDS = 86_400.0


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeRequest:
    adapter: str = ""
    min_policy_version: int = 0
    sampling: SamplingParams = field(default_factory=SamplingParams)
    overridden: frozenset[str] = frozenset()
    """The fields of `sampling` that replace the agent's."""
    top_logprobs: int = 0
    return_sampling_mask: bool = False
    return_raw_logprobs: bool = False
    return_entropy: bool = False
    return_routed_experts: bool = False
    render_history: bool = False
    idle_seconds: float = DEFAULT_IDLE_SECONDS

    def __post_init__(self) -> None:
        limits.check_lengths(self)
        check_count("min_policy_version", self.min_policy_version, bits=64)
        check_count("top_logprobs", self.top_logprobs)
        limits.check_top_logprobs("top_logprobs", self.top_logprobs)
        check_real("idle_seconds", self.idle_seconds, allow_zero=False, high=MAX_IDLE_SECONDS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """Give `base_url` and `api_key` to the agent. The key can only sample in this episode."""

    id: str
    base_url: str
    api_key: str = field(repr=False)


class BranchReason(enum.StrEnum):
    RETRY = "retry"
    """The same history was answered before: a repeated call, or a further choice of one call."""
    EDITED_HISTORY = "edited_history"
    """A message differs from the one that stood in its place, as after a summary."""
    NEW_CONVERSATION = "new_conversation"
    """Even the first message is new, as a sub-agent's is."""
    CHANGED_OPTIONS = "changed_options"
    """The tools or the chat template's variables differ."""
    TEMPLATE = "template"
    """The history is unchanged, but the chat template wrote it with other tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Branch:
    """Where and why a row left the earlier ones."""

    reason: BranchReason
    row: int
    """The earlier row that shares the most messages with it."""
    shared_messages: int
    shared_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeTurn:
    """One reply of the policy, which is `token_ids[start:end]` of its row."""

    start: int
    end: int
    call: int
    """Counts the episode's calls from 0, in the order of their arrival."""
    finish_reason: FinishReason
    temperature: float
    cached_prompt_tokens: int
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordedTurn:
    """What one reply adds to its row: the part that a server keeps and sends."""

    row: int
    call: int
    temperature: float
    sample: Sample
    """Its `prompt_token_ids` and `routed_experts` leave out what the row already has."""
    images: tuple[bytes, ...] = ()
    branch: Branch | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeRow:
    """One token sequence to train on. Each token was sampled after exactly those before it.

    `token_ids`, `loss_mask`, `logprobs` and `policy_versions` have one length, and so have
    `raw_logprobs`, `entropies`, `top_logprobs` and `sampling_masks` if they were asked for. Where
    the mask is 0, all but the ids are filler: zero or empty.
    `routed_experts[position][layer]` covers every position but the last.
    """

    token_ids: tuple[int, ...]
    loss_mask: tuple[int, ...]
    logprobs: tuple[float, ...]
    policy_versions: tuple[int, ...]
    raw_logprobs: tuple[float, ...] = ()
    entropies: tuple[float, ...] = ()
    top_logprobs: tuple[TopLogprobs, ...] = ()
    sampling_masks: tuple[tuple[int, ...], ...] = ()
    routed_experts: tuple[tuple[tuple[int, ...], ...], ...] = ()
    images: tuple[bytes, ...] = field(default=(), repr=False)
    """The files whose expanded placeholders are among the ids, in their order."""
    turns: tuple[EpisodeTurn, ...] = ()
    branch: Branch | None = None
    """None for an episode's first row."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeRecord:
    """Each token of each reply that the agent was given is in the loss of exactly one row."""

    rows: tuple[EpisodeRow, ...] = ()
    unfinished_samples: int = 0
    """Replies that were asked for and are in no row: the call failed, or was dropped half way."""
    errors: tuple[str, ...] = ()
    """The first few different errors that the agent was sent, refusals of its requests included."""

    @classmethod
    def of(
        cls, turns: Iterable[RecordedTurn], unfinished_samples: int, errors: Iterable[str]
    ) -> Self:
        by_row: dict[int, list[RecordedTurn]] = {}
        for turn in turns:
            by_row.setdefault(turn.row, []).append(turn)
        rows = tuple(map(_row, by_row.values()))
        return cls(rows=rows, unfinished_samples=unfinished_samples, errors=tuple(errors))


def _row(recorded: list[RecordedTurn]) -> EpisodeRow:
    samples = [turn.sample for turn in recorded]

    def column(name: str, filler: object) -> tuple[Any, ...]:
        values: list[object] = []
        for sample in samples:
            values += [filler] * len(sample.prompt_token_ids)
            values += getattr(sample, name)
        return tuple(values) if any(getattr(sample, name) for sample in samples) else ()

    token_ids: list[int] = []
    loss_mask: list[int] = []
    turns = []
    for turn, sample in zip(recorded, samples, strict=True):
        token_ids += sample.prompt_token_ids + sample.token_ids
        loss_mask += [0] * len(sample.prompt_token_ids) + [1] * len(sample.token_ids)
        assert sample.finish_reason is not None
        turns.append(
            EpisodeTurn(
                start=len(token_ids) - len(sample.token_ids),
                end=len(token_ids),
                call=turn.call,
                finish_reason=sample.finish_reason,
                temperature=turn.temperature,
                cached_prompt_tokens=sample.cached_prompt_tokens,
                text=sample.text,
            )
        )
    return EpisodeRow(
        token_ids=tuple(token_ids),
        loss_mask=tuple(loss_mask),
        logprobs=column("logprobs", 0.0),
        policy_versions=column("policy_versions", 0),
        raw_logprobs=column("raw_logprobs", 0.0),
        entropies=column("entropies", 0.0),
        top_logprobs=column("top_logprobs", TopLogprobs()),
        sampling_masks=column("sampling_masks", ()),
        routed_experts=tuple(chain.from_iterable(sample.routed_experts for sample in samples)),
        images=tuple(chain.from_iterable(turn.images for turn in recorded)),
        turns=tuple(turns),
        branch=recorded[0].branch,
    )
