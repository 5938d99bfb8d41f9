"""Logprobs in the shapes of OpenAI's and vLLM's replies."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any, NamedTuple

from rollout_grpc.core.generation import Sample, TopLogprobs
from rollout_grpc.core.scoring import ScoredPosition
from rollout_grpc.tokenization.token_text import TokenText

Json = dict[str, Any]
TokenName = Callable[[int], str]


class Position(NamedTuple):
    token: int
    logprob: float
    top: TopLogprobs

    def candidates(self) -> dict[int, float]:
        """The token itself, and then the most likely ones, as vLLM lists them."""
        top = zip(self.top.token_ids, map(finite, self.top.logprobs), strict=True)
        return {self.token: finite(self.logprob)} | dict(top)


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI writes this number in its place."""
    return logprob if math.isfinite(logprob) else -9999.0


def sampled(sample: Sample) -> Iterator[Position]:
    tops = sample.top_logprobs or repeat(TopLogprobs())
    return map(Position, sample.token_ids, sample.logprobs, tops)


def scored(prompt: Sequence[int], scores: Sequence[ScoredPosition], k: int) -> Iterator[Position]:
    """All but the prompt's first token, which nothing predicts."""
    for token, score in zip(prompt[1:], scores, strict=True):
        top = TopLogprobs(score.top.token_ids[:k], score.top.logprobs[:k])
        yield Position(token, score.logprob, top)


def for_completion(
    positions: Sequence[Position],
    name_of: TokenName,
    token_text: TokenText,
    offset: int,
    first: int | None,
) -> tuple[Json, int]:
    """Also gives the offset of the next token. `first` is a prompt's first token, if echoed."""
    unscored = [] if first is None else [first]
    tokens = [*unscored, *(position.token for position in positions)]
    # A character counts where its first byte is.
    lengths = (sum(byte & 0xC0 != 0x80 for byte in token_text.raw(token)) for token in tokens)
    *offsets, end = accumulate(lengths, initial=offset)
    nothing = [None] * len(unscored)
    tops = [{name_of(t): value for t, value in p.candidates().items()} for p in positions]
    shaped = {
        "tokens": [name_of(token) for token in tokens],
        "token_logprobs": [*nothing, *(finite(position.logprob) for position in positions)],
        "top_logprobs": [*nothing, *tops],
        "text_offset": offsets,
    }
    return shaped, end


def for_chat(sample: Sample, name_of: TokenName, token_text: TokenText) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {
            "token": name_of(token),
            "logprob": finite(logprob),
            "bytes": [*token_text.raw(token)],
        }

    return {
        "content": [
            entry(token, logprob) | {"top_logprobs": [*map(entry, top.token_ids, top.logprobs)]}
            for token, logprob, top in sampled(sample)
        ]
    }


def for_token_route(sample: Sample, name_of: TokenName) -> Json:
    """vLLM has named these tokens in two ways, and clients read either."""

    def entry(token: int, logprob: float) -> Json:
        return {"token_id": token, "token": name_of(token), "logprob": finite(logprob)}

    return {
        "content": [
            entry(position.token, position.logprob)
            | {"top_logprobs": [entry(*pair) for pair in position.candidates().items()]}
            for position in sampled(sample)
        ]
    }


def for_prompt(
    prompt: Sequence[int], scores: Sequence[ScoredPosition], k: int, name_of: TokenName
) -> list[Json | None]:
    """vLLM's `prompt_logprobs`."""
    shaped: list[Json | None] = [None]
    for position, score in zip(scored(prompt, scores, k), scores, strict=True):
        ranks = {position.token: score.rank}
        ranks |= {token: rank for rank, token in enumerate(position.top.token_ids, 1)}
        shaped.append(
            {
                str(token): {
                    "logprob": value,
                    "rank": ranks[token],
                    "decoded_token": name_of(token),
                }
                for token, value in position.candidates().items()
            }
        )
    return shaped
