"""Prompts to tokens, and sampled tokens back to text."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import GenerateRequest

_INCOMPLETE = "\ufffd"


class TextStream:
    """Decodes token by token. It holds back half a character, and what may begin a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        # A token's text depends on the one before it, so the window starts with decoded tokens.
        self._window: list[int] = []
        self._settled_tokens = self._settled_length = 0
        self._ready: list[str] = []
        self._held = self._unsettled = ""
        self._hold = max(map(len, stop), default=1) - 1

    def add(self, token: int) -> bool:
        """Returns whether a stop string has appeared. The text then ends before it."""
        self._window.append(token)
        self._unsettled = self._decode(self._window)[self._settled_length :]
        text = self._held + self._unsettled
        searched = text.rstrip(_INCOMPLETE)
        if found := [at for stop in self._stop if (at := searched.find(stop)) >= 0]:
            self._held, self._unsettled = text[: min(found)], ""
            return True
        if self._unsettled and searched == text:
            del self._window[: self._settled_tokens]
            self._settled_tokens = len(self._window)
            self._settled_length = len(self._decode(self._window))
            cut = max(0, len(text) - self._hold)
            self._ready.append(text[:cut])
            self._held, self._unsettled = text[cut:], ""
        return False

    def take(self, *, last: bool) -> str:
        """The text since the previous call."""
        text = "".join(self._ready)
        self._ready.clear()
        return text + self._held + self._unsettled if last else text


class TextCodec:
    """Without a tokenizer, it serves token ids alone."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.tokenizer = tokenizer
        self._decode: Callable[[list[int]], Any] = lambda _: ""
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            self._decode = partial(backend.decode, skip_special_tokens=True)
        elif tokenizer is not None:
            self._decode = partial(
                tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )

    def encode(self, request: GenerateRequest) -> tuple[int, ...]:
        """The tokens of a prompt that was given as text or as messages."""
        tokenizer = self._require("a text or chat prompt")
        if request.prompt:
            has_bos = bool(tokenizer.bos_token) and request.prompt.startswith(tokenizer.bos_token)
            return tuple(tokenizer.encode(request.prompt, add_special_tokens=not has_bos))
        return self.encode_chat([{"role": m.role, "content": m.content} for m in request.messages])

    def encode_chat(self, chat: list[dict[str, Any]], **options: Any) -> tuple[int, ...]:
        """`options` go to the chat template: `tools`, for one."""
        tokenizer = self._require("a chat prompt")
        if not tokenizer.chat_template:
            raise InvalidRequestError(
                "The model has no chat template. Send text or token ids in place of messages."
            )
        options = {"add_generation_prompt": True} | options
        try:
            text = tokenizer.apply_chat_template(chat, tokenize=False, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(f"The chat template refused the messages: {error}") from error
        return tuple(tokenizer.encode(str(text), add_special_tokens=False))

    def stream(self, stop: Sequence[str]) -> TextStream:
        if stop:
            self._require("a stop string")
        return TextStream(self._decode, stop)

    def _require(self, purpose: str) -> PreTrainedTokenizerBase:
        if self.tokenizer is None:
            raise InvalidRequestError(
                f"The served folder has no tokenizer, which {purpose} needs. Use token ids."
            )
        return self.tokenizer
