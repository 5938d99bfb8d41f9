"""The routes by which a client uses the server's tokenizer."""

import asyncio
from typing import Any

from rollout_grpc.core.checks import check_token_ids
from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.core.limits import check_limit
from rollout_grpc.server.http.chat.answer import prompt_of
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.openai import messages
from rollout_grpc.server.http.openai.schemas import ChatPrompt
from rollout_grpc.server.http.schemas import Items, ModelRequest, unsupported
from rollout_grpc.server.http.state import AppState, State

MAX_LENGTH = 1 << 20
"""Of a text or a list of tokens. It may exceed the context, as a document to be cut up does."""


class TokenizeRequest(ChatPrompt, ModelRequest):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[int]


async def tokenize(body: TokenizeRequest, state: State) -> Json:
    """The tokens that a completion of this `prompt`, or a chat of these `messages`, starts with."""
    tokenizer = _tokenizer(state)
    if body.prompt is not None:
        for name in sorted(body.model_fields_set & ChatPrompt.model_fields.keys()):
            raise RequestError(f"Set only one of prompt and {name}.", field=name)
        await state.adapter_for(body.model, may_come=False)
        tokens = await asyncio.to_thread(_encode, tokenizer, body.prompt, body.add_special_tokens)
    elif not body.messages:
        raise RequestError("Set prompt or messages.", field="prompt")
    elif body.add_special_tokens:
        raise unsupported("add_special_tokens", "The chat template writes those that it needs.")
    else:
        chat = await asyncio.to_thread(messages.translate, body)
        tokens = list(await prompt_of(state, None, body, chat))
    names = None
    if body.return_token_strs:
        names = await asyncio.to_thread(tokenizer.convert_ids_to_tokens, tokens)
    sizes = {"count": len(tokens), "max_model_len": state.info.max_model_len}
    return sizes | {"tokens": tokens, "token_strs": names}


async def detokenize(body: DetokenizeRequest, state: State) -> Json:
    """Special tokens are written out."""
    tokenizer = _tokenizer(state)
    await state.adapter_for(body.model, may_come=False)
    check_limit("tokens", len(body.tokens), MAX_LENGTH, "tokens", "Send fewer.")
    check_token_ids("tokens", body.tokens, max(state.info.vocab_size, len(tokenizer)))
    text = await asyncio.to_thread(
        tokenizer.decode, body.tokens, clean_up_tokenization_spaces=False
    )
    return {"prompt": text}


async def tokenizer_info(state: State) -> Json:
    tokenizer = _tokenizer(state)
    return {
        **{name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        "tokenizer_class": type(tokenizer).__name__,
        "model_max_length": state.info.max_model_len,
        "chat_template": state.backend.codec.chat_template,
    }


def _tokenizer(state: AppState) -> Any:
    if (tokenizer := state.backend.codec.tokenizer) is None:
        raise PreconditionError("The served folder has no tokenizer.")
    return tokenizer


def _encode(tokenizer: Any, text: str, add_special_tokens: bool | None) -> list[int]:
    check_limit("prompt", len(text), MAX_LENGTH, "characters", "Send it in parts.")
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    adds = add_special_tokens is not False and not has_bos
    return list(tokenizer.encode(text, add_special_tokens=adds, verbose=False))
