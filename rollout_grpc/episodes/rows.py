"""An episode's token rows, and which of its replies a history holds."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from rollout_grpc.core.episodes import Branch, BranchReason
from rollout_grpc.core.generation import FinishReason, Sample
from rollout_grpc.episodes.continuation import shared_length
from rollout_grpc.episodes.history import History, Said, chained
from rollout_grpc.tokenization.chat_format import Json


@dataclass(slots=True, eq=False)
class Row:
    number: int
    options: bytes
    token_ids: array[int] = field(default_factory=lambda: array("I"))
    images: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Reply:
    row: Row
    start: int
    end: int
    """Among the row's tokens."""
    position: int
    """Among the messages."""
    said: Said
    stopped: bool
    earlier: Reply | None

    @property
    def token_ids(self) -> tuple[int, ...]:
        """With all that came before it."""
        return tuple(self.row.token_ids[: self.end])

    @property
    def ends_row(self) -> bool:
        return self.end == len(self.row.token_ids)

    def can_go_on_as(self, prefill: Said) -> bool:
        """Not past its stop, nor after a space that the agent's text would then lack."""
        return not self.stopped and prefill.space_after == self.said.space_after

    def lineage(self) -> Iterator[Reply]:
        reply: Reply | None = self
        while reply:
            yield reply
            reply = reply.earlier

    def follows_sampled(self, tokens: frozenset[int]) -> bool:
        """Whether one of these is among its `token_ids` because the policy sampled it."""
        return any(
            each.token_ids == self.token_ids[: each.end]
            for each in self.lineage()
            if not tokens.isdisjoint(each.row.token_ids[each.start : each.end])
        )


@dataclass(frozen=True, slots=True)
class Prompt:
    history: History
    parent: Reply | None
    """The last of our replies in the history."""
    token_ids: array[int]
    """As the model read them, with the images expanded."""
    images: int


class Rows:
    """It only grows, so one thread may look a history up while another adds a reply."""

    def __init__(self) -> None:
        self._count = 0
        self._replies: dict[bytes, list[Reply]] = {}
        """By the messages up to and including each."""
        self._seen: dict[bytes, Row] = {}
        """For each prefix of messages, the last row that had it."""
        self._answered: set[bytes] = set()

    def last_reply_in(self, history: History) -> Reply | None:
        for position, said in reversed(history.said.items()):
            replies = [
                reply
                for reply in reversed(self._replies.get(history.prefixes[position + 1], ()))
                if reply.row.options == history.options
                and (position != history.reply_position or reply.can_go_on_as(said))
                and all(each.said.allows(history.said[each.position]) for each in reply.lineage())
            ]
            if replies:
                # Equal messages may stand for different tokens. Failing a sign, take the latest.
                return max(replies, key=lambda r: (r.said.call_ids == said.call_ids, r.ends_row))
        return None

    def place(self, prompt: Prompt) -> tuple[Row, Branch | None]:
        """The row that a reply to `prompt` extends, or a new one and how it differs."""
        parent, history = prompt.parent, prompt.history
        extends = parent is not None and parent.ends_row
        if parent and extends and prompt.token_ids[: parent.end] == parent.row.token_ids:
            return parent.row, None
        row = Row(self._count, history.options)
        if not self._count:
            return row, None
        shared = sum(prefix in self._seen for prefix in history.prefixes) - 1
        other = self._seen[history.prefixes[shared]]
        if not shared:
            reason = BranchReason.NEW_CONVERSATION
        elif other.options != history.options:
            reason = BranchReason.CHANGED_OPTIONS
        elif history.prefixes[-1] in self._answered:
            reason = BranchReason.RETRY
        elif parent and extends:
            reason, other = BranchReason.TEMPLATE, parent.row
        else:
            reason = BranchReason.EDITED_HISTORY
        tokens = shared_length(prompt.token_ids, other.token_ids)
        return row, Branch(
            reason=reason, row=other.number, shared_messages=shared, shared_tokens=tokens
        )

    def unseen_messages(self, history: History) -> int:
        return sum(prefix not in self._seen for prefix in history.prefixes)

    def add(
        self, row: Row, prompt: Prompt, sample: Sample, message: Json, stops: list[str]
    ) -> None:
        """`row` is what `place` has just given. An agent may put one of `stops` back."""
        history, earlier = prompt.history, prompt.parent
        self._count = max(self._count, row.number + 1)
        row.token_ids.extend(prompt.token_ids[len(row.token_ids) :])
        row.token_ids.extend(sample.token_ids)
        row.images = prompt.images
        position, start = history.reply_position, len(prompt.token_ids)
        if earlier and earlier.position == position:  # This one continued it, and replaces it.
            start, earlier = min(start, earlier.start), earlier.earlier
        stopped = sample.finish_reason is FinishReason.STOP
        for ending in ("", *stops):
            said = Said.of(history.whole(message, ending))
            prefix = chained(history.prefixes[position], said.answer)
            reply = Reply(row, start, len(row.token_ids), position, said, stopped, earlier)
            self._replies.setdefault(prefix, []).append(reply)
            self._seen[prefix] = row
        self._seen |= dict.fromkeys(history.prefixes, row)
        self._answered.add(history.prefixes[-1])
