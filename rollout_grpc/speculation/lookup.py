"""N-gram lookup: what followed a sample's last tokens where they occurred before."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

MAX_DRAFT = 7
MAX_MATCH = 12
# Of the latest places that are compared, those that match longest get a vote.
_COMPARED, _VOTERS = 256, 12
_GAP = array("q", [-1] * MAX_MATCH)
_BACK, _AHEAD = np.arange(MAX_MATCH), np.arange(1, MAX_DRAFT + 1)


class Evidence(NamedTuple):
    """Why a token is expected. Acceptance is measured for each value of this."""

    matched: int
    """How many tokens before it are the same, where it was found."""
    repeated: bool
    """It was found in several places."""
    disputed: bool
    """Other tokens were found too, after matches that are nearly as long."""


class Guess(NamedTuple):
    token_id: int
    evidence: Evidence


class Corpus:
    """Runs of tokens, with gaps between them that no match or draft crosses."""

    def __init__(self, runs: Iterable[array[int]]) -> None:
        self._tokens = np.frombuffer(_GAP.tobytes().join([b"", *runs, b""]), np.int64)

    def guesses(self, context: array[int]) -> Iterator[Guess]:
        """The likeliest way to go on after `context`, token by token."""
        voters = self._continuations(context)
        for depth in range(MAX_DRAFT):
            weights: dict[int, float] = defaultdict(float)
            for matched, following in voters:
                if following[depth] >= 0:
                    weights[following[depth]] += (matched + depth) ** 2
            if not weights:
                return
            token = max(weights, key=weights.__getitem__)
            voters = [voter for voter in voters if voter[1][depth] == token]
            longest = min(voters[0][0] + depth, MAX_MATCH)
            disputed = weights[token] < 0.75 * sum(weights.values())
            yield Guess(token, Evidence(longest, len(voters) > 1, disputed))

    def _continuations(self, context: array[int]) -> list[tuple[int, list[int]]]:
        """The lengths of the longest matches, in falling order, each with the tokens after it."""
        tokens, backwards = self._tokens, np.array(context[: -MAX_MATCH - 1 : -1])
        ends = np.flatnonzero(tokens == context[-1])
        ends = ends[tokens[ends + 1] >= 0]
        if len(ends) > _COMPARED and len(context) > 1:
            ends = ends[tokens[ends - 1] == context[-2]]
        if not len(ends):
            return []
        ends = ends[: -_COMPARED - 1 : -1, None]
        lengths = (tokens[ends - _BACK[: len(backwards)]] == backwards).cumprod(1).sum(1)
        best = np.argsort(-lengths, kind="stable")[:_VOTERS]
        return list(zip(lengths[best].tolist(), tokens[ends[best] + _AHEAD].tolist(), strict=True))
