"""The tokens between a sampled reply and the next one, as the chat template would write them.

The template renders the whole history with a marker in the reply's place, and only what follows
the marker is tokenised. So it does not matter what the template would make of the reply itself.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import TYPE_CHECKING

from rollout_grpc.core.chat import Chat
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.tokenization.chat_format import TOOL_CALLS, Json

if TYPE_CHECKING:  # It imports transformers, which waits until the server listens.
    from rollout_grpc.tokenization.tokenizer import TextCodec

_AS_LAST_MESSAGE = {"add_generation_prompt": False, "continue_final_message": False}


def tokens_after(
    codec: TextCodec, chat: Chat, position: int, last_token: int, *, stopped: bool
) -> tuple[int, ...] | None:
    """What follows the reply at `position`. None if the template leaves that message out.

    `stopped` says that `last_token` ended the reply, and not a limit.
    """
    marker = f"m{secrets.token_hex(12)}"
    stand_in = _stand_in(chat.messages[position], marker)
    # A template may refuse what the policy wrote in an earlier reply, too.
    until = [_stand_in(m, ".") if _is_reply(m) else m for m in chat.messages[:position]]
    until.append(stand_in)

    def after_marker(messages: list[Json], options: Json) -> tuple[int, ...] | None:
        _, found, text = codec.render_chat(messages, **options).rpartition(marker)
        return codec.tokenize(text, "messages", add_special_tokens=False) if found else None

    rest = after_marker(until + chat.messages[position + 1 :], chat.template_options)
    if rest is None:
        return None
    try:
        ending = after_marker(until, chat.template_options | _AS_LAST_MESSAGE) or ()
    except InvalidRequestError:  # Some templates want a result for each call.
        ending = rest
    shared = shared_length(ending, rest)

    if stopped and last_token in codec.added_tokens:
        # A model may stop at the token that opens the next message, as GLM does.
        if last_token in rest[: shared + 1]:
            return rest[rest.index(last_token) + 1 :]
        # A template may end the last message with one token and others with another, as gpt-oss's.
        if ending[shared : shared + 1] == (last_token,):
            return rest[shared + 1 :]
    # The reply did not end its turn as the template does, so the template's end is added.
    start = 0
    if TOOL_CALLS in stand_in:  # But not the end of the call, which the reply has.
        special = (at for at in range(shared) if rest[at] in codec.special_tokens)
        start = max(special, default=shared)
        # Llama 3.1 may end a call with a token that the template keeps for built-in tools.
        closes = rest[start : start + 1] == (getattr(codec.tokenizer, "eos_token_id", None),)
        own = last_token in codec.special_tokens and last_token in codec.control_tokens({})
        if stopped and closes and own:
            return rest[start + 1 :]
    ended = last_token in codec.special_tokens and rest[start : start + 1] == (last_token,)
    return rest[start + ended :]


def image_tokens(codec: TextCodec) -> frozenset[int]:
    """Those with which the template marks the place of an image."""
    text = {"type": "text", "text": "?"}
    plain, pictured = (
        codec.encode_chat([{"role": "user", "content": parts}])
        for parts in ([text], [{"type": "image"}, text])
    )
    return codec.added_tokens.intersection(pictured).difference(plain)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def _is_reply(message: Json) -> bool:
    return message["role"] == "assistant" and not isinstance(message.get("content"), list)


def _stand_in(message: Json, marker: str) -> Json:
    """Calls keep their names and ids, which templates write into the results."""
    if not message.get(TOOL_CALLS):
        return {"role": "assistant", "content": marker}
    calls = [
        call | {"function": call["function"] | {"arguments": {"value": marker}}}
        for call in message[TOOL_CALLS]
    ]
    return {"role": "assistant", "content": "", TOOL_CALLS: calls}
