"""Grammars, with llguidance: compiled once on threads of their own, and followed by each sample."""

import json
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from rollout_grpc.core.generation import GenerateRequest, Grammar, SamplingParams
from rollout_grpc.sampling.edits import LogitEdits
from rollout_grpc.tokenization.formats import cause_of, format_grammar, unenforceable
from rollout_grpc.tokenization.tokenizer import TextCodec

CACHED_GRAMMARS = 128
_THREADS = 2
# An object takes four for each optional property, and a choice among rules one for each.
_MAX_PARSER_ITEMS = 1 << 14
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_TOKEN_BY_ID = re.compile(r"<\[\d+\]>")


class CompiledGrammar(NamedTuple):
    start: LLMatcher
    """It is only ever copied."""
    end_ids: frozenset[int]


class GrammarMatch:
    """The logits processor that keeps a sample inside its grammar."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._token_ids: list[int] = []
        self._matcher: LLMatcher | None = None
        """Made when the sample first runs, so that those in the queue take no memory."""

    def edit(self, edits: LogitEdits, row: int, drafted: Sequence[int]) -> None:
        matcher = self._current()
        if not drafted:
            edits.matchers[row] = matcher
        # A row after a token that is masked, or that ends the sample, is never read.
        elif self._grammar.end_ids.isdisjoint(drafted):
            taken = matcher.try_consume_tokens(list(drafted))
            if taken == len(drafted) or matcher.is_error():
                size = 4 * math.ceil(edits.vocab_size / 32)
                mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, size)
                edits.allow_matching(row, mask, matcher)
            if not matcher.rollback(taken):
                # An error is for good, and a wrong draft must not cost the sample its matcher.
                self._matcher = None
                for other in [r for r, each in edits.matchers.items() if each is matcher]:
                    edits.matchers[other] = self._current()

    def advance(self, token_id: int) -> bool:
        if token_id in self._grammar.end_ids:
            return True
        self._token_ids.append(token_id)
        if self._matcher:
            self._matcher.consume_token(token_id)
        return False

    def forced_tokens(self) -> list[int]:
        """Those that the grammar leaves no choice of, from the next one on."""
        return self._current().compute_ff_tokens()

    def _current(self) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._grammar.start.deep_copy()
            for token in self._token_ids:
                self._matcher.consume_token(token)
        return self._matcher


class GrammarCompiler:
    """Any thread may call it. Calls with the same grammar share one compilation."""

    def __init__(self, codec: TextCodec, vocab_size: int, end_ids: frozenset[int]) -> None:
        self._codec, self._vocab_size, self._end_ids = codec, vocab_size, end_ids
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._cache: OrderedDict[Hashable, Future[CompiledGrammar]] = OrderedDict()
        self._cache_lock, self._tokenizer_lock = threading.Lock(), threading.Lock()

    def index_vocabulary(self) -> None:
        """Call it before serving, since llguidance holds the GIL for it, up to seconds.

        It raises nothing: if llguidance cannot read the tokenizer, only grammars are refused.
        """

        def index() -> list[LLTokenizer]:
            with self._tokenizer_lock:
                return [self._tokenizer, self._with_tags_as_text]

        wait([self._threads.submit(index)])

    def submit(self, request: GenerateRequest) -> Future[CompiledGrammar] | None:
        """Returns at once. None if the request has no grammar."""
        params = request.sampling
        if not (request.grammar or params.has_format):
            return None
        key = request.grammar or (params.json_schema, params.regex, params.choices)
        with self._cache_lock:
            future = self._cache.pop(key, None)
            if future is None or (future.done() and future.exception()):
                future = self._threads.submit(self._compile, request.grammar, params)
            self._cache[key] = future
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return future

    def close(self) -> None:
        """Waits for the compilations that have begun."""
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, grammar: Grammar | None, params: SamplingParams) -> CompiledGrammar:
        grammar = grammar or format_grammar(params)
        with self._tokenizer_lock:
            tokenizer, source = self._prepare(grammar)
        limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now.
        faults = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if faults:
            raise unenforceable(grammar.field, cause_of(faults[0]))
        return CompiledGrammar(matcher, self._end_ids)

    def _prepare(self, grammar: Grammar) -> tuple[LLTokenizer, str]:
        if not hasattr(self._codec.tokenizer, "backend_tokenizer"):
            raise unenforceable(grammar.field, "it needs a tokenizer.json, and the model has none")
        if not self._end_ids:
            raise unenforceable(
                grammar.field, "the model has no end-of-sequence token to end it with"
            )
        try:
            tokenizer = self._tokenizer
        except ValueError as error:
            raise unenforceable(
                grammar.field, f"llguidance cannot read the tokenizer: {error}"
            ) from None
        text = grammar.source.replace("\\", "")
        if not any(tag in text for tag in self._codec.tags.values()):
            return tokenizer, grammar.source
        # Where text such as <think> is forced, llguidance would insist on the added token for it,
        # and then not accept that token as text.
        by_id = _TOKEN_BY_ID.search(grammar.source)
        return tokenizer if by_id else self._with_tags_as_text, _NO_FORCING + grammar.source

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Less the added tokens that the model lacks, as Gemma 3's text models do one."""
        served: Any = self._codec.tokenizer
        parts = json.loads(served.backend_tokenizer.to_str())
        added = [token for token in parts["added_tokens"] if token["id"] < self._vocab_size]
        parts |= {"added_tokens": added, "padding": None, "truncation": None}
        return LLTokenizer(json.dumps(parts), self._vocab_size, sorted(self._end_ids))

    @cached_property
    def _with_tags_as_text(self) -> LLTokenizer:
        """Here a token is special only if a sample's text leaves it out."""
        plain, special = self._tokenizer, self._codec.special_tokens.keys() | self._end_ids
        tags = {at: tag for at, tag in self._codec.tags.items() if at < self._vocab_size}
        if tags.keys() <= special:
            return plain
        pieces = _Pieces(plain)
        for number, tag in tags.items():
            pieces.tokens[number] = b"\xff" * (number in special) + tag.encode()
        return LLTokenizer(TokenizerWrapper(pieces), eos_token=sorted(self._end_ids))


class _Pieces:
    """A tokenizer in the form that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.eos_token_id, self._tokenize = tokenizer.eos_token, tokenizer.tokenize_bytes
        self.tokens = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenize(text)
