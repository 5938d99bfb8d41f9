"""What a caller asks of `Generate`, and what comes back."""

import enum
from dataclasses import dataclass, replace
from typing import Any, Self

from rollout_grpc.core import limits
from rollout_grpc.core.checks import check_count, check_real, check_token_ids, check_within
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.pickling import loads_older_pickles

_FORMATS = ("json_schema", "regex", "choices")
_CHAT_OPTIONS = {
    "tools": (),
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "chat_template_kwargs": "",
    "continue_final_message": False,
    "add_generation_prompt": None,
    "parse_reply": False,
}


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    """JSON, unless the model gave a string as the arguments. Then it is that string."""
    id: str = ""


@loads_older_pickles
@dataclass(frozen=True, slots=True)
class ChatMessage:
    role: str
    content: str
    image_count: int = 0
    """How many of the request's images come before `content`."""
    parts: tuple[str | None, ...] = ()
    """In place of those two: texts, with None wherever the request's next image stands."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """Of the call that a tool's message answers."""
    name: str = ""

    @property
    def characters(self) -> int:
        """Of its text alone, since a template may leave out the rest."""
        return len(self.content) + sum(map(len, filter(None, self.parts)))

    @property
    def size(self) -> int:
        """In characters, with one for each part and each call."""
        others = self.role, self.reasoning, self.tool_call_id, self.name
        calls = (1 + len(c.name) + len(c.arguments) + len(c.id) for c in self.tool_calls)
        return self.characters + len(self.parts) + sum(map(len, others)) + sum(calls)


@dataclass(frozen=True, slots=True)
class Grammar:
    """In a syntax of llguidance's."""

    source: str
    field: str
    """The option that it was made from, for errors to name."""


@dataclass(frozen=True, slots=True)
class Resumption:
    """A sample that began elsewhere, and what its caller has been sent of it."""

    index: int
    token_ids: tuple[int, ...] = ()
    characters: int = 0
    """Of its text. The tokens do not tell, since what is held back depends on the pieces."""


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to sample: masks, bias, penalties, temperature, truncation. The defaults are neutral."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Token ids, each with what is added to its logit."""
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    """Empty for all."""
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    json_schema: str = ""
    """As JSON text."""
    regex: str = ""
    choices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        limits.check_lengths(self)
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens, low=1)
        if self.seed is not None:
            check_count("seed", self.seed, bits=64)
        check_count("top_k", self.top_k, low=-1, bits=31)
        check_real("temperature", self.temperature)
        check_real("top_p", self.top_p, allow_zero=False, high=1)
        check_real("min_p", self.min_p, high=1)
        check_real("repetition_penalty", self.repetition_penalty, allow_zero=False)
        check_token_ids("stop_token_ids", self.stop_token_ids)
        check_token_ids("allowed_token_ids", self.allowed_token_ids)
        check_within("presence_penalty", self.presence_penalty, limits.MAX_PENALTY)
        check_within("frequency_penalty", self.frequency_penalty, limits.MAX_PENALTY)
        _check_strings("stop", self.stop)
        _check_strings("bad_words", self.bad_words)
        _check_logit_bias(self.logit_bias)
        check_count("min_tokens", self.min_tokens)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens is {self.min_tokens}, but max_tokens is only {self.max_tokens}.",
                "min_tokens",
            )
        if len(formats := [name for name in _FORMATS if getattr(self, name)]) > 1:
            raise InvalidRequestError(f"Set only one of {' and '.join(formats)}.", formats[-1])
        characters, limit = sum(map(len, self.choices)), limits.MAX_GRAMMAR_CHARACTERS
        limits.check_limit("choices", characters, limit, "characters", "Send fewer.")

    @property
    def has_format(self) -> bool:
        return bool(self.json_schema or self.regex or self.choices)


def _check_strings(name: str, strings: tuple[str, ...]) -> None:
    if "" in strings:
        raise InvalidRequestError(f"{name} holds an empty string, which every text contains.", name)
    longest, unit = max(map(len, strings), default=0), "characters in one string"
    limits.check_limit(name, longest, limits.MAX_STOP_CHARACTERS, unit, "Shorten it.")


def _check_logit_bias(pairs: tuple[tuple[int, float], ...]) -> None:
    token_ids = [token for token, _ in pairs]
    check_token_ids("logit_bias", token_ids)
    if len(set(token_ids)) < len(token_ids):
        raise InvalidRequestError("logit_bias names a token more than once.", "logit_bias")
    for _, bias in pairs:
        check_within("logit_bias", bias, limits.MAX_LOGIT_BIAS)


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateRequest:
    """Exactly one of `prompt_token_ids`, `prompt` and `messages` is given."""

    prompt_token_ids: tuple[int, ...] = ()
    prompt: str = ""
    messages: tuple[ChatMessage, ...] = ()
    sampling: SamplingParams = SamplingParams()
    n: int = 1
    top_logprobs: int = 0
    return_sampling_mask: bool = False
    min_policy_version: int = 0
    stream: bool = False
    adapter: str = ""
    images: tuple[bytes, ...] = ()
    return_prompt_token_ids: bool = False
    return_routed_experts: bool = False
    request_id: str = ""
    script: tuple[tuple[int, ...], ...] = ()
    """Not on the wire. For each of the `n` samples, the tokens to give in place of sampled ones."""
    resume: tuple[Resumption, ...] = ()
    """Not on the wire. If given, only these samples run, each from where it stood."""
    chat_reply: bool = False
    """Not on the wire. The ids are a rendered chat, so the text starts as a new message does."""
    return_raw_logprobs: bool = False
    return_entropy: bool = False
    tools: tuple[str, ...] = ()
    """Each as JSON text, in the form of OpenAI's chat completions."""
    tool_choice: str = "auto"
    """Or "none", "required", or a tool's name."""
    parallel_tool_calls: bool = True
    chat_template_kwargs: str = ""
    """A JSON object."""
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    parse_reply: bool = False
    grammar: Grammar | None = None
    """Not on the wire. For the whole reply, in place of the format that `sampling` has."""

    def __post_init__(self) -> None:
        given = [name for name in ("prompt_token_ids", "prompt", "messages") if getattr(self, name)]
        if not given:
            raise InvalidRequestError(
                "The prompt is empty: it has 0 tokens, and needs at least 1. "
                "Set prompt_token_ids, prompt or messages.",
                "prompt",
            )
        if len(given) > 1:
            raise InvalidRequestError(f"Set only one of {' and '.join(given)}.", given[-1])
        limits.check_lengths(self)
        self._check_chat()
        limits.check_image_bytes(self.images)
        check_token_ids("prompt_token_ids", self.prompt_token_ids)
        check_count("n", self.n, low=1)
        limits.check_group(self.n, len(self.prompt_token_ids))
        check_count("top_logprobs", self.top_logprobs)
        limits.check_top_logprobs("top_logprobs", self.top_logprobs)
        check_count("min_policy_version", self.min_policy_version, bits=64)

    @property
    def characters(self) -> int:
        """Of the text to tokenise, before any chat template."""
        return len(self.prompt) + sum(message.characters for message in self.messages)

    def with_prompt_ids(self, token_ids: tuple[int, ...], grammar: Grammar | None) -> Self:
        """The same request, once its chat has been rendered."""
        neutral: dict[str, Any] = _CHAT_OPTIONS
        return replace(
            self,
            messages=(),
            prompt_token_ids=token_ids,
            chat_reply=not self.continue_final_message,
            grammar=grammar,
            **neutral,
        )

    def _check_chat(self) -> None:
        if not self.messages:
            for name, neutral in _CHAT_OPTIONS.items():
                if getattr(self, name) != neutral:
                    raise InvalidRequestError(f"{name} needs a prompt of chat messages.", name)
            return
        text = sum(message.size for message in self.messages) + sum(map(len, self.tools))
        text += len(self.chat_template_kwargs)
        limits.check_limit("messages", text, limits.MAX_TEXT_CHARACTERS, "characters", "Send less.")
        if any(m.parts and (m.content or m.image_count) for m in self.messages):
            raise InvalidRequestError(
                "A message has parts, and also content or image_count. Set one kind.", "messages"
            )


class FinishReason(enum.StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"


@dataclass(frozen=True, slots=True)
class TopLogprobs:
    """The most likely tokens at one position, most likely first."""

    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


@loads_older_pickles
@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One completion or, while streaming, a piece of one. Pieces with one `index` concatenate.

    `logprobs` and `policy_versions` have one entry per token. So have `top_logprobs`,
    `sampling_masks`, `raw_logprobs` and `entropies` if they were asked for. An empty mask means the
    whole vocabulary.
    `finish_reason` and the two prompt counts are set on a sample's last piece.
    `routed_experts[position][layer]` covers the prompt and every sampled token but the last.
    """

    index: int = 0
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    policy_versions: tuple[int, ...] = ()
    top_logprobs: tuple[TopLogprobs, ...] = ()
    sampling_masks: tuple[tuple[int, ...], ...] = ()
    text: str = ""
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    prompt_token_ids: tuple[int, ...] = ()
    routed_experts: tuple[tuple[tuple[int, ...], ...], ...] = ()
    raw_logprobs: tuple[float, ...] = ()
    """Under the model's own distribution at the temperature: no mask, penalty or truncation."""
    entropies: tuple[float, ...] = ()
    """Of that same distribution, in nats."""
    content: str | None = None
    """If the reply was parsed, its text without the reasoning and the tool calls."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> ChatMessage:
        """The reply, to append to the chat for its next turn."""
        content = self.text if self.content is None else self.content
        return ChatMessage(
            "assistant", content, reasoning=self.reasoning, tool_calls=self.tool_calls
        )
