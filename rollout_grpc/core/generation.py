"""What a caller asks of `Generate`, and what comes back."""

import enum
from dataclasses import dataclass

from rollout_grpc.core import limits
from rollout_grpc.core.checks import check_count, check_real, check_token_ids
from rollout_grpc.core.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class ChatMessage:
    role: str
    content: str
    image_count: int = 0
    """How many of the request's images come before `content`."""


@dataclass(frozen=True, slots=True)
class Resumption:
    """A sample that began elsewhere, and what its caller has been sent of it."""

    index: int
    token_ids: tuple[int, ...] = ()
    characters: int = 0
    """Of its text. The tokens do not tell, since what is held back depends on the pieces."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to sample: penalty, temperature, min-p, top-k, top-p. The defaults are neutral."""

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
        if "" in self.stop:
            raise InvalidRequestError(
                "stop holds an empty string, which every text contains.", "stop"
            )
        longest = max(map(len, self.stop), default=0)
        unit = "characters in one string"
        limits.check_limit("stop", longest, limits.MAX_STOP_CHARACTERS, unit, "Shorten it.")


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
    chat_reply: bool = False
    """Not on the wire. The ids are a rendered chat, so the text starts as a new message does."""
    script: tuple[tuple[int, ...], ...] = ()
    """Not on the wire. For each of the `n` samples, the tokens to give in place of sampled ones."""
    resume: tuple[Resumption, ...] = ()
    """Not on the wire. If given, only these samples run, each from where it stood."""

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
        text = sum(len(message.role) + len(message.content) for message in self.messages)
        limits.check_limit("messages", text, limits.MAX_TEXT_CHARACTERS, "characters", "Send less.")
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
        return len(self.prompt) + sum(len(message.content) for message in self.messages)


class FinishReason(enum.StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"


@dataclass(frozen=True, slots=True)
class TopLogprobs:
    """The most likely tokens at one position, most likely first."""

    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One completion or, while streaming, a piece of one. Pieces with one `index` concatenate.

    `logprobs` and `policy_versions` have one entry per token. So have `top_logprobs` and
    `sampling_masks` if they were asked for; an empty mask means the whole vocabulary.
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
