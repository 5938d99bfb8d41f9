"""Completions that a server replays in place of drawing its own."""

import asyncio
import operator
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from rollout_grpc.core.errors import PreconditionError, RolloutError
from rollout_grpc.core.generation import GenerateRequest, Sample

Completion = str | Mapping[str, Any] | Sequence[int]
"""Text, an assistant's message, or exact token ids."""

_Tokens = tuple[int, ...]
_PROMPT_END_SHOWN = 80


def tool_call(name: str, /, **arguments: Any) -> dict[str, Any]:
    """A script's entry that calls a tool, in whatever format the model's chat template has."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Script:
    """Stands between the API servers and the backend that is given to `over`."""

    def __init__(self, completions: Sequence[Completion], per_conversation: bool) -> None:
        if isinstance(completions, str | Mapping):
            raise TypeError("script is a list of completions. Put a single one in brackets.")
        self._completions = list(completions)
        self._per_conversation = per_conversation
        self._unused = list(range(len(self._completions)))
        self._turns: dict[_Tokens, int] = {}
        self._overrun: str | None = None

    def over(self, backend: Any) -> "Script":
        self._backend = backend
        self._entries = [
            _tokens(completion, backend.codec.tokenizer, f"script[{index}]")
            for index, completion in enumerate(self._completions)
        ]
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_backend"], name)

    def take_overrun(self) -> str | None:
        overrun, self._overrun = self._overrun, None
        return overrun

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        if self._per_conversation:
            taken, entries = [], [await self._turn_of(request)] * request.n
        else:
            taken = entries = self._take(request)
        scripted = replace(request, script=tuple(self._entries[entry] for entry in entries))
        try:
            async with aclosing(self._backend.generate(scripted)) as pieces:
                async for piece in pieces:
                    taken = []
                    yield piece
        except RolloutError:
            # A refused call has replayed nothing, and its retry should get the same entries.
            self._unused = sorted(self._unused + taken)
            raise

    def _take(self, request: GenerateRequest) -> list[int]:
        if request.n > len(self._unused):
            raise self._ran_out(
                f"a call asked for {request.n} more, and {len(self._unused)} were left",
                "Add entries, or replay it for every conversation with per_conversation=True.",
                request,
            )
        taken, self._unused = self._unused[: request.n], self._unused[request.n :]
        return taken

    async def _turn_of(self, request: GenerateRequest) -> int:
        """A prompt continues a conversation if it starts with the prompt of an earlier turn."""
        codec = self._backend.codec
        prompt = request.prompt_token_ids or await asyncio.to_thread(codec.encode, request)
        if prompt not in self._turns:
            earlier = (turn for seen, turn in self._turns.items() if prompt[: len(seen)] == seen)
            self._turns[prompt] = max(earlier, default=-1) + 1
        turn = self._turns[prompt]
        if turn >= len(self._entries):
            raise self._ran_out(f"a conversation reached turn {turn + 1}", "Add entries.", request)
        return turn

    def _ran_out(self, how: str, way_out: str, request: GenerateRequest) -> RolloutError:
        prompt: object = request.prompt or (request.messages and request.messages[-1].content)
        if ids := list(request.prompt_token_ids):
            tokenizer = self._backend.codec.tokenizer
            known = tokenizer is not None and max(ids) < len(tokenizer)
            prompt = tokenizer.decode(ids) if known else ids
        message = (
            f"The script of {len(self._entries)} completions ran out: {how}. "
            f"The prompt ended with {str(prompt)[-_PROMPT_END_SHOWN:]!r}. {way_out}"
        )
        self._overrun = self._overrun or message
        return PreconditionError(message)


def _tokens(completion: Completion, tokenizer: Any, name: str) -> _Tokens:
    if not isinstance(completion, str | Mapping):
        try:
            tokens = tuple(map(operator.index, completion))
        except TypeError:
            raise TypeError(
                f"{name} must be text, a message or a list of token ids, not {completion!r}."
            ) from None
        if not tokens:
            raise ValueError(f"{name} has no tokens, and a completion needs at least one.")
        return tokens
    if tokenizer is None:
        raise ValueError(f"{name} needs a tokenizer, and the model has none. Use token ids.")
    end = tokenizer.eos_token or ""
    text = completion if isinstance(completion, str) else _rendered(completion, tokenizer, name)
    return tuple(tokenizer.encode(text.removesuffix(end) + end, add_special_tokens=False))


def _rendered(message: Mapping[str, Any], tokenizer: Any, name: str) -> str:
    """What the model would have to write for the chat template to hold this message."""
    chat = [{"role": "user", "content": "?"}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    whole: str = tokenizer.apply_chat_template(
        [*chat, {"role": "assistant", "content": ""} | dict(message)], tokenize=False
    )
    text = whole.removeprefix(prompt).rstrip()
    tools = [call.get("function", call)["name"] for call in message.get("tool_calls", ())]
    if not whole.startswith(prompt) or any(tool not in text for tool in tools):
        raise ValueError(
            f"The model's chat template cannot write {name} as a reply. Give it as text."
        )
    return text
