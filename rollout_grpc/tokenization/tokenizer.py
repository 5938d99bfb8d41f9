"""Prompts to tokens, and sampled tokens back to text."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import GenerateRequest, SamplingParams
from rollout_grpc.core.limits import MAX_TOKENS
from rollout_grpc.tokenization.chat_format import ChatFormat, plainest
from rollout_grpc.tokenization.detokenizer import Vocabulary
from rollout_grpc.tokenization.messages import chat_of, template_options, template_variables
from rollout_grpc.tokenization.reply_layout import ReplyLayout

NO_VISION = "The served model reads text alone, so it takes no images."
# Tokenising takes some 200 bytes of memory for each token, so long texts are counted in slices.
_SLICE_CHARACTERS = 1 << 14


class TextCodec:
    """Without a tokenizer, it serves token ids alone."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        model_type: str = "",
        chat_template: str | None = None,
        image_refusal: str = NO_VISION,
    ) -> None:
        """`chat_template` is a processor's, which takes each message as a list of parts."""
        self.tokenizer = tokenizer
        self.chat_format = ChatFormat(tokenizer, self._render, model_type)
        self.reply_layout = ReplyLayout(self)
        self._template, self.image_refusal = chat_template, image_refusal
        self._control_tokens: dict[str, dict[int, str]] = {}
        self.max_model_len = MAX_TOKENS
        """Text that is far longer is refused before it is tokenised."""

    @property
    def chat_template(self) -> Any:
        """Its text, several by their names, or None."""
        return self._template or getattr(self.tokenizer, "chat_template", None)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer, special = self.tokenizer, self.special_tokens
        if tokenizer is None:
            return Vocabulary(lambda _: "", lambda _: False)
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            return Vocabulary(
                backend.decode,
                cache(lambda t: t not in special and backend.id_to_token(t) is not None),
                byte_fallback=backend.token_to_id("<0x80>") is not None,
            )
        decode: Any = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        known = set(tokenizer.get_vocab().values()) - {*special, *tokenizer.all_special_ids}
        return Vocabulary(decode, known.__contains__)

    def vocabulary_for(self, params: SamplingParams, stop_token_ids: frozenset[int]) -> Vocabulary:
        """With the special tokens that this request wants in its text."""
        shown: set[int] = set()
        if not params.skip_special_tokens:
            self._require("skip_special_tokens")
            shown = set(self.special_tokens)
            if not params.include_stop_str_in_output:
                shown -= stop_token_ids
        elif params.include_stop_str_in_output:
            shown = {self._special_ids[s] for s in params.stop if s in self._special_ids}
        plain = self.vocabulary
        if not shown:
            return plain
        decode: Any = plain.decode
        return replace(
            plain,
            decode=partial(decode, skip_special_tokens=False),
            has_text=lambda token: token in shown or plain.has_text(token),
        )

    def spellings(self, words: Sequence[str], vocab_size: int) -> set[tuple[int, ...]]:
        """The tokens of each word, by itself and after a space."""
        if not words:
            return set()
        spaced = [" " + word for word in words if not word[0].isspace()]
        encoded = self._require("bad_words")([*words, *spaced], add_special_tokens=False)
        return {tuple(ids) for ids in encoded["input_ids"] if ids and max(ids) < vocab_size}

    def check_fits(self, field: str, characters: int, context: int) -> None:
        """Tokenising a text that is far too long would take seconds, and gigabytes."""
        if characters > 16 * context and characters > self._longest_token * context:
            raise InvalidRequestError(
                f"The prompt has {characters:,} characters, which is more than the context's "
                f"{context:,} tokens can hold. Shorten it, or raise --max-model-len.",
                field,
            )

    @cached_property
    def _longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._require("a text or chat prompt").get_vocab()))

    def encode(
        self, request: GenerateRequest, edit: Callable[[str], str] = lambda text: text
    ) -> tuple[int, ...]:
        """The tokens of a prompt that was given as text or as messages, after `edit`."""
        tokenizer = self._require("a text or chat prompt")
        text = edit(request.prompt or self._render_request(request))
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        bare = bool(request.prompt) and not has_bos
        field = "prompt" if request.prompt else "messages"
        return self.tokenize(text, field, add_special_tokens=bare)

    def _render_request(self, request: GenerateRequest) -> str:
        self.check_template_variables(variables := template_variables(request))
        return self.render_chat(chat_of(request), **variables, **template_options(request))

    def tokenize(self, text: str, field: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        tokenizer, context = self._require("a text or chat prompt"), self.max_model_len
        if len(text) > _SLICE_CHARACTERS and len(text.encode(errors="replace")) > 8 * context:
            tokens = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                part = text[start : start + _SLICE_CHARACTERS]
                tokens += len(tokenizer.encode(part, add_special_tokens=False, verbose=False))
                # The cuts split a few tokens, so only a count that is clearly too high decides.
                if tokens > 2 * context:
                    raise InvalidRequestError(
                        f"The prompt's first {start + len(part):,} characters take about "
                        f"{tokens:,} tokens, but the context holds {context:,}. Shorten it, or "
                        "raise --max-model-len.",
                        field,
                    )
        return tuple(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_chat(self, chat: list[dict[str, Any]], **options: Any) -> tuple[int, ...]:
        """`options` go to the chat template: `tools`, for one.

        A message's content is a string, or a list of `text` and `image` parts. Each image gets its
        placeholder, which is not expanded. A tool call's arguments are an object or any string.
        """
        text = self.render_chat(chat, **options)
        return self.tokenize(text, "messages", add_special_tokens=False)

    def check_template_variables(self, variables: Mapping[str, Any]) -> None:
        """A caller may set a template's variables, but not bring a template, which is a program."""
        functions = PreTrainedTokenizerBase.apply_chat_template, TextCodec.encode_chat
        for name in (name for each in functions for name in inspect.signature(each).parameters):
            if name in variables:
                field = f"chat_template_kwargs.{name}"
                raise InvalidRequestError(
                    f"{field} is not supported, since it is no variable of the template.", field
                )

    def render_chat(self, chat: list[dict[str, Any]], **options: Any) -> str:
        """The assistant's messages may be anything that a policy wrote."""
        chat = [self.chat_format.as_history(m) if m["role"] == "assistant" else m for m in chat]
        try:
            return self._render(chat, **options)
        except InvalidRequestError:
            return self._render([plainest(message) for message in chat], **options)

    def _render(self, chat: list[dict[str, Any]], **options: Any) -> str:
        tokenizer = self._require("a chat prompt")
        if not (self._template or tokenizer.chat_template):
            raise InvalidRequestError(
                "The model has no chat template. Send text or token ids in place of messages."
            )
        chat = [self._shaped(message) for message in chat]
        options = {"add_generation_prompt": True} | options
        try:
            return str(
                tokenizer.apply_chat_template(
                    chat, chat_template=self._template, tokenize=False, **options
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(f"The chat template refused the messages: {error}") from error

    def _shaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """A template that meets content of the other shape may print it, or drop it."""
        content = message.get("content")
        if isinstance(content, list):
            if self.image_refusal and any(part["type"] == "image" for part in content):
                raise InvalidRequestError(self.image_refusal)
            if not self._template:
                return message | {"content": "".join(part["text"] for part in content)}
        elif isinstance(content, str) and self._template:
            return message | {"content": [{"type": "text", "text": content}]}
        return message

    def stop_token_ids(
        self, stop: Sequence[str], *, skip_special_tokens: bool = True
    ) -> frozenset[int]:
        """Of the stop strings that are special tokens, which a sample's text may leave out."""
        for string in stop:
            self._require("a stop string")
            inside = next((token for token in self._special_ids if token in string), None)
            if inside and skip_special_tokens and string not in self._special_ids:
                raise InvalidRequestError(
                    f"The stop string {quoted(string)} holds the special token {quoted(inside)}, "
                    "which never appears in a sample's text. Stop at that token by itself.",
                    "stop",
                )
        return frozenset(self._special_ids[s] for s in stop if s in self._special_ids)

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return {number: token.content for number, token in added.items() if token.special}

    @cached_property
    def added_tokens(self) -> frozenset[int]:
        """The special tokens, and tags such as `<tool_call>`."""
        return frozenset(getattr(self.tokenizer, "added_tokens_decoder", ()))

    @cached_property
    def tags(self) -> dict[int, str]:
        """The added tokens that are no text to llguidance: the special ones, and any in <>."""
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return {
            number: token.content
            for number, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }

    def control_tokens(self, response_template: dict[str, Any]) -> dict[int, str]:
        """The added tokens that the chat template or this response template uses."""
        key = str(response_template)
        if key not in self._control_tokens:
            tokenizer = self._require("a chat prompt")
            used = f"{self._template or tokenizer.chat_template} {tokenizer.eos_token} "
            used += key.replace("\\", "")
            self._control_tokens[key] = {
                number: token.content
                for number, token in getattr(tokenizer, "added_tokens_decoder", {}).items()
                if len(token.content.strip()) > 1 and token.content in used
            }
        return self._control_tokens[key]

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        return {text: number for number, text in self.special_tokens.items()}

    def _require(self, purpose: str) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise InvalidRequestError(
                f"The served folder has no tokenizer, which {purpose} needs. Use token ids."
            )
        return self.tokenizer
