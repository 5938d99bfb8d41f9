"""Logits processors: what a sample's options and its own history do to its next token."""

import copy
from array import array
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol, Self

import numpy as np

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.sampling.edits import Bitmask, LogitEdits, Shifts, bitmask
from rollout_grpc.sampling.grammar import CompiledGrammar, GrammarMatch

Tokens = tuple[int, ...]


class LogitsProcessor(Protocol):
    """Each sample has its own. It has been told of every sampled token before it is asked."""

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        """Says what to do to the logits that follow the sampled tokens and then `drafted`.

        That is exactly what it would say after `advance` with each of those. It changes no state,
        and may be repeated.
        """

    def advance(self, token_id: int) -> bool:
        """Takes note of the sampled token. Returns whether the sample is complete with it."""


class Processors:
    """Makes the processors of a request's samples, which share whatever has no state."""

    def __init__(
        self,
        params: SamplingParams,
        vocab_size: int,
        stop_token_ids: Collection[int] = (),
        bad_words: Collection[Tokens] = (),
        grammar: CompiledGrammar | None = None,
    ) -> None:
        self._params, self._vocab_size, self._grammar = params, vocab_size, grammar
        self._bias = LogitBias(params.logit_bias) if params.logit_bias else None
        self._allowed = _allowed_tokens(params, vocab_size, bad_words)
        self._endings: dict[Tokens, list[int]] = defaultdict(list)
        for word in (word for word in bad_words if len(word) > 1):
            self._endings[word[:-1]].append(word[-1])
        self._lengths = set(map(len, self._endings))
        self._no_stop = None
        if params.min_tokens and stop_token_ids:
            self._no_stop = bitmask(stop_token_ids, vocab_size, allow=False)

    def of(self, prompt: Tokens, sampled: Tokens, script: Tokens = ()) -> list[LogitsProcessor]:
        """For a sample that has `sampled` already. A script's tokens must not be masked."""
        params = self._params
        made: list[LogitsProcessor] = [Script(script)] if script else self._masks()
        if self._bias:
            made.append(self._bias)
        if params.repetition_penalty != 1:
            made.append(RepetitionPenalty(params.repetition_penalty, prompt))
        if params.presence_penalty or params.frequency_penalty:
            made.append(CountPenalty(params.presence_penalty, params.frequency_penalty))
        for processor in made:
            for token in sampled:
                processor.advance(token)
        return made

    def _masks(self) -> list[LogitsProcessor]:
        made: list[LogitsProcessor] = [self._allowed] if self._allowed else []
        if self._endings:
            made.append(BadWords(self._endings, self._lengths, self._vocab_size))
        if self._no_stop is not None:
            made.append(MinTokens(self._params.min_tokens, self._no_stop))
        if self._grammar:
            made.append(GrammarMatch(self._grammar))
        return made


class Script:
    """Replays a completion."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._token_ids, self._position = token_ids, 0

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        if (position := self._position + len(drafted)) < len(self._token_ids):
            edits.forced[row] = self._token_ids[position]

    def advance(self, token_id: int) -> bool:
        self._position += 1
        return self._position == len(self._token_ids)


class AllowedTokens:
    def __init__(self, mask: Bitmask) -> None:
        self._mask = mask

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        edits.allow(row, self._mask)

    def advance(self, token_id: int) -> bool:
        return False


def _allowed_tokens(
    params: SamplingParams, vocab_size: int, bad_words: Collection[Tokens]
) -> AllowedTokens | None:
    banned = {word[0] for word in bad_words if len(word) == 1}
    if not params.allowed_token_ids:
        return AllowedTokens(bitmask(banned, vocab_size, allow=False)) if banned else None
    if not (left := set(params.allowed_token_ids) - banned):
        raise InvalidRequestError("bad_words rules out all of allowed_token_ids.", "bad_words")
    return AllowedTokens(bitmask(left, vocab_size, allow=True))


class BadWords:
    """Masks the last token of each word whose other tokens the completion ends with."""

    def __init__(
        self, endings: dict[Tokens, list[int]], lengths: Collection[int], vocab_size: int
    ) -> None:
        """`endings` are by the tokens before them, which come in these `lengths`."""
        self._endings, self._lengths, self._vocab_size = endings, lengths, vocab_size
        self._tail: deque[int] = deque(maxlen=max(lengths))

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        tail = (*self._tail, *drafted)
        if banned := [t for n in self._lengths for t in self._endings.get(tail[-n:], ())]:
            edits.allow(row, bitmask(banned, self._vocab_size, allow=False))

    def advance(self, token_id: int) -> bool:
        self._tail.append(token_id)
        return False


class MinTokens:
    """Masks the stop tokens, unless nothing else is allowed, as at the end of a grammar."""

    def __init__(self, count: int, no_stop: Bitmask) -> None:
        self._missing, self._no_stop = count, no_stop

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        if len(drafted) < self._missing:
            edits.preferred[row] = self._no_stop

    def advance(self, token_id: int) -> bool:
        self._missing -= 1
        return False


class LogitBias:
    def __init__(self, pairs: Iterable[tuple[int, float]]) -> None:
        token_ids, values = zip(*pairs, strict=True)
        self._shifts = Shifts(np.array(token_ids, np.int64), np.array(values, np.float32))

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        edits.biases[row] = self._shifts

    def advance(self, token_id: int) -> bool:
        return False


class RepetitionPenalty:
    def __init__(self, penalty: float, prompt: Iterable[int]) -> None:
        self.factor = min(max(penalty, 1e-30), 1e30)
        self.seen = array("q", set(prompt))
        """It only grows, so a copy on the device needs only what is new."""

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        edits.penalties[row] = self._after(drafted) if drafted else self

    def advance(self, token_id: int) -> bool:
        # A repeated entry writes the same value twice, which is cheaper than a set for each sample.
        self.seen.append(token_id)
        return False

    def _after(self, drafted: Sequence[int]) -> Self:
        other = copy.copy(self)
        other.seen = self.seen + array("q", drafted)
        return other


class CountPenalty:
    """The presence and frequency penalties. They count the completion, and not the prompt."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = np.float32(presence), np.float32(frequency)
        self._places: dict[int, int] = {}
        self._token_ids, self._counts = array("q"), array("f")

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        state = self._after(drafted) if drafted else self
        if state._counts:
            values = np.array(state._counts) * -self._frequency - self._presence
            edits.count_penalties[row] = Shifts(np.array(state._token_ids), values)

    def advance(self, token_id: int) -> bool:
        place = self._places.setdefault(token_id, len(self._counts))
        if place == len(self._counts):
            self._token_ids.append(token_id)
            self._counts.append(0)
        self._counts[place] += 1
        return False

    def _after(self, drafted: Sequence[int]) -> Self:
        other = copy.copy(self)
        other._places = self._places.copy()
        other._token_ids, other._counts = self._token_ids[:], self._counts[:]
        for token in drafted:
            other.advance(token)
        return other
