"""The samples of one chat request as an assistant's messages."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import Sample, SamplingParams, ToolCall
from rollout_grpc.tokenization.chat_format import TOOL_CALLS, Json
from rollout_grpc.tokenization.reply_parser import ReplyParser

if TYPE_CHECKING:  # It imports transformers, which waits until the server listens.
    from rollout_grpc.tokenization.tokenizer import TextCodec


class Replies:
    """Make it off the event loop. A sample's first piece, and a long one, take time too."""

    def __init__(
        self,
        codec: TextCodec,
        prompt: tuple[int, ...],
        params: SamplingParams,
        *,
        tools: Sequence[Json] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        continues: bool = False,
        finds_reasoning: bool = False,
    ) -> None:
        """With `finds_reasoning`, tools or a format, no response template has to be declared."""
        with_tools, formats = bool(tools) and tool_choice != "none", codec.chat_format
        self._template = formats.response_template(with_tools=with_tools)
        if with_tools and TOOL_CALLS not in (self._template or {}).get("fields", ()):
            raise InvalidRequestError(
                "The server cannot read tool calls in the format of this model's chat template. "
                "Save the tokenizer with a response_template (trl.chat_template_utils."
                "add_response_schema has many), serve it with a --chat-template that writes calls "
                'as Qwen does, or set tool_choice to "none".',
                "tools",
            )
        if not with_tools and (finds_reasoning or params.has_format):
            self._template = formats.reasoning_template or codec.reply_layout.response_template
        self._codec, self._prompt, self._params, self._tools = codec, prompt, params, list(tools)
        self._parallel, self._continues = parallel_tool_calls, continues
        self._parsers: dict[int, ReplyParser] = {}
        self._calls: Counter[int] = Counter()
        self.reasoning_tokens = 0

    def parsed(self, piece: Sample) -> Sample:
        """With what it adds to the content, the reasoning and the tool calls of its message."""
        if self._template is None:
            return replace(piece, content=piece.text)
        parser = self._parsers.pop(piece.index, None) or ReplyParser(
            self._codec,
            self._template,
            self._prompt,
            tools=self._tools,
            params=self._params,
            continues=self._continues,
        )
        if not piece.finish_reason:
            self._parsers[piece.index] = parser
        delta = parser.delta(piece)
        calls = delta.tool_calls[: None if self._parallel else 1 - self._calls[piece.index]]
        self._calls[piece.index] += len(calls)
        self.reasoning_tokens += delta.reasoning_tokens
        return replace(
            piece,
            content=delta.content,
            reasoning=delta.reasoning,
            tool_calls=tuple(ToolCall(*call, f"call_{secrets.token_hex(12)}") for call in calls),
        )
