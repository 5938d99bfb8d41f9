"""How much one request may ask for, whatever the model. Each limit lies well above real use."""

from collections.abc import Sequence

from rollout_grpc.core.errors import InvalidRequestError

MAX_MESSAGE_BYTES = 64 << 20
MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 1 << 16
MAX_TOKENS = 1 << 22
MAX_GROUP_TOKENS = 1 << 25
"""`n` times the prompt's length, because each sample holds its own copy of the prompt."""
MAX_TEXT_CHARACTERS = 1 << 23
MAX_MESSAGES = 1 << 14
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1 << 16
MAX_BAD_WORDS = 4096
MAX_ALLOWED_TOKENS = 1 << 20
MAX_BIASED_TOKENS = 1 << 16
MAX_LOGIT_BIAS = 100
MAX_PENALTY = 2
"""For presence and frequency. Like the bias, it may be as far below zero."""
MAX_GRAMMAR_CHARACTERS = 1 << 18
"""Of a schema, of a regular expression, or of all choices together."""
MAX_TOOL_GRAMMAR_CHARACTERS = 1 << 20
"""Of the one grammar for all of a request's tools."""
MAX_CHOICES = 1 << 14
MAX_TOOLS = 1024
MAX_IMAGES = 256
MAX_IMAGE_BYTES = 60 << 20
"""Of all of a request's images together."""
MAX_NAME_CHARACTERS = 256
"""Of an adapter's name or a request id."""

_LENGTHS = {
    "prompt_token_ids": (MAX_TOKENS, "tokens"),
    "token_ids": (MAX_TOKENS, "tokens"),
    "prompt": (MAX_TEXT_CHARACTERS, "characters"),
    "messages": (MAX_MESSAGES, "entries"),
    "stop": (MAX_STOP_STRINGS, "strings"),
    "stop_token_ids": (MAX_STOP_TOKENS, "tokens"),
    "bad_words": (MAX_BAD_WORDS, "strings"),
    "allowed_token_ids": (MAX_ALLOWED_TOKENS, "tokens"),
    "logit_bias": (MAX_BIASED_TOKENS, "tokens"),
    "json_schema": (MAX_GRAMMAR_CHARACTERS, "characters"),
    "regex": (MAX_GRAMMAR_CHARACTERS, "characters"),
    "choices": (MAX_CHOICES, "strings"),
    "tools": (MAX_TOOLS, "entries"),
    "tool_choice": (MAX_NAME_CHARACTERS, "characters"),
    "images": (MAX_IMAGES, "entries"),
    "adapter": (MAX_NAME_CHARACTERS, "characters"),
    "request_id": (MAX_NAME_CHARACTERS, "characters"),
}


def check_limit(field: str, amount: int, limit: int, unit: str, way_out: str) -> None:
    if amount > limit:
        raise InvalidRequestError(
            f"{field} comes to {amount:,} {unit}, but the limit is {limit:,}. {way_out}", field
        )


def check_lengths(request: object) -> None:
    """Takes a value, or its message before anything is copied out of it."""
    for field, (limit, unit) in _LENGTHS.items():
        if (length := len(getattr(request, field, ()))) > limit:
            check_limit(field, length, limit, unit, "Shorten it.")


def check_top_logprobs(field: str, count: int) -> None:
    check_limit(field, count, MAX_TOP_LOGPROBS, "tokens at each position", "Ask for fewer.")


def check_image_bytes(images: Sequence[bytes]) -> None:
    way_out = "Scale the images down, or send them as JPEG files."
    check_limit("images", sum(map(len, images)), MAX_IMAGE_BYTES, "bytes", way_out)


def check_group(n: int, prompt_tokens: int) -> None:
    way_out = "Make several calls, which share the prompt's cache."
    check_limit("n", n, MAX_SAMPLES, "samples", way_out)
    unit = "prompt tokens over all samples"
    check_limit("n", int(n) * prompt_tokens, MAX_GROUP_TOKENS, unit, way_out)
