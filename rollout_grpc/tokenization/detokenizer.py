"""Turns sampled tokens into text as they come, in time that is linear in their number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from rollout_grpc.core.generation import SamplingParams

_INCOMPLETE = "\ufffd"
_CHARACTER_TOKENS = 4
"""A character has at most so many bytes, and a token at least one."""
_MAX_PENDING_TOKENS = 2 * _CHARACTER_TOKENS
_MAX_CONTEXT_TOKENS = 64
_RUN_TOKENS = 64


class Context(NamedTuple):
    """Tokens whose text has been given out."""

    token_ids: tuple[int, ...] = ()
    text: str = ""


NO_CONTEXT = Context()


@dataclass(frozen=True)
class Vocabulary:
    decode: Callable[[list[int]], str]
    has_text: Callable[[int], bool]
    """False for special tokens and for ids beyond the tokenizer's, which `decode` leaves out."""
    byte_fallback: bool = True
    """It may be of the kind that spoils a whole run of byte tokens for one stray byte."""

    def context(self, token_ids: Sequence[int]) -> Context:
        """As much of their end as the text of the next tokens depends on."""
        tail: list[int] = []
        text = ""
        for token in filter(self.has_text, reversed(token_ids)):
            tail.insert(0, token)
            text = self.decode(tail)
            # Starting inside a character would spoil a byte-fallback decoder's whole run of bytes.
            if text[:1] not in ("", _INCOMPLETE) or len(tail) == _MAX_CONTEXT_TOKENS:
                break
        # Ending inside one does so too, and hides the whole characters before it.
        for cut in range(1, _CHARACTER_TOKENS) if text.endswith(_INCOMPLETE) else ():
            whole = self.decode(tail[:-cut])
            if len(whole.rstrip(_INCOMPLETE)) > len(text.rstrip(_INCOMPLETE)):
                text = whole + _INCOMPLETE
        return Context(tuple(tail), text)


class Detokenizer:
    """It holds back half a character, and what may begin a stop string.

    A token's text depends on its neighbours, so each is decoded in a short window that starts with
    its context. tokenizers' `DecodeStream` is no faster, and does not serve here: its window grows
    without bound on special tokens and stray bytes, and it cannot give up what it holds at the end.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: Sequence[str] = (),
        context: Context = NO_CONTEXT,
        *,
        min_tokens: int = 0,
        keep_stop: bool = False,
    ) -> None:
        """A stop string that ends within the first `min_tokens` tokens does not count."""
        self._unstoppable, self._keep_stop = min_tokens, keep_stop
        self._vocabulary, self._stop, self._context = vocabulary, stop, context
        self._pending: list[int] = []
        self._ready: list[str] = []
        self._held = self._incomplete = ""
        self._hold = max(map(len, stop), default=1) - 1
        self._sent_before = 0

    @classmethod
    def following(cls, params: SamplingParams, vocabulary: Vocabulary, context: Context) -> Self:
        keep_stop = params.include_stop_str_in_output
        return cls(
            vocabulary, params.stop, context, min_tokens=params.min_tokens, keep_stop=keep_stop
        )

    def add(self, token: int) -> bool:
        """Returns whether a stop string has appeared. The text then ends before it, or with it."""
        self._unstoppable -= 1
        if not self._vocabulary.has_text(token):
            return False
        known = len(self._held) + len(self._incomplete.rstrip(_INCOMPLETE))
        text = self._held + self._settle([token])
        if self._stop and self._unstoppable < 0:
            searched = text + self._incomplete.rstrip(_INCOMPLETE)
            starts = ((searched.find(s, max(0, known + 1 - len(s))), s) for s in self._stop)
            if found := [(at, at + len(stop)) for at, stop in starts if at >= 0]:
                start, end = min(found)
                self._held, self._incomplete = searched[: end if self._keep_stop else start], ""
                return True
        cut = max(0, len(text) - self._hold)
        self._ready.append(text[:cut])
        self._held = text[cut:]
        return False

    def extend(self, token_ids: Sequence[int]) -> None:
        """Like `add` for each, but several times faster. None of them may end a stop string."""
        vocabulary, tokens = self._vocabulary, list(filter(self._vocabulary.has_text, token_ids))
        unstoppable, self._unstoppable = self._unstoppable - len(token_ids), len(tokens)
        for start in range(0, len(tokens), _RUN_TOKENS):
            run = tokens[start : start + _RUN_TOKENS]
            if self._stop or (vocabulary.byte_fallback and self._has_stray_bytes(run)):
                for token in run:
                    self.add(token)
            else:
                self._ready.append(self._settle(run))
        self._unstoppable = unstoppable

    def resume(self, token_ids: Sequence[int], characters: int) -> None:
        """Goes on from another one, which took these tokens and gave out so much text."""
        self.extend(token_ids)
        self._sent_before = characters

    def take(self, *, last: bool) -> str:
        """The text since the previous call."""
        text = "".join(self._ready) + (self._held + self._incomplete if last else "")
        self._ready.clear()
        repeated = min(self._sent_before, len(text))
        self._sent_before -= repeated
        return text[repeated:]

    def _has_stray_bytes(self, run: list[int]) -> bool:
        window = [*self._context.token_ids, *self._pending, *run]
        return len(run) > 1 and _INCOMPLETE in self._vocabulary.decode(window)

    def _settle(self, tokens: list[int]) -> str:
        """The new text that no later token can change."""
        decode, pending, known = self._vocabulary.decode, self._pending, self._context.text
        pending += tokens
        window = [*self._context.token_ids, *pending]
        text = decode(window)
        if text.startswith(known):
            new = text[len(known) :]
        elif known.endswith(_INCOMPLETE):  # The prompt ended inside this character.
            new = text[len(known.rstrip(_INCOMPLETE)) :]
        else:  # A byte-fallback decoder has spoilt known characters for a stray byte after them.
            new = decode(pending)
        if new and not new.endswith(_INCOMPLETE):
            self._context, self._pending = self._vocabulary.context(window), []
            self._incomplete = ""
            return new
        if len(pending) < _MAX_PENDING_TOKENS:
            self._incomplete = new
            return ""
        # These are stray bytes, of which only the last few may still become a character.
        tail, self._pending, self._incomplete = pending[-_CHARACTER_TOKENS:], [], new[-1:]
        self._context = Context(tuple(tail), decode(tail).removesuffix(self._incomplete))
        return new[:-1]
