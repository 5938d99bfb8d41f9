"""A reply as a message, and as the events that build one."""

import json
from collections import deque
from collections.abc import Iterator

from rollout_grpc.core.generation import FinishReason
from rollout_grpc.core.limits import MAX_STOP_CHARACTERS
from rollout_grpc.server.http.anthropic.schemas import MessagesRequest
from rollout_grpc.server.http.chat.answer import Answer
from rollout_grpc.server.http.chat.blocks import Block, BlockWriter, Kind
from rollout_grpc.server.http.generation import Piece
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.tokenization.token_text import TokenText

_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {
    FinishReason.STOP: "end_turn",
    FinishReason.LENGTH: "max_tokens",
    # It tells a client that the message goes on if it is sent back, which holds here too.
    FinishReason.ABORT: "pause_turn",
}


class MessageWriter(BlockWriter):
    def __init__(self, answer: Answer, body: MessagesRequest, token_text: TokenText) -> None:
        super().__init__(answer)
        self._stops, self._token_text = body.stop, token_text
        self._hidden = {Kind.REASONING} if body.thinking.display == "omitted" else set()
        self._finish_reason = FinishReason.STOP
        # A character has at most four bytes, and a token at least one.
        self._last_tokens: deque[int] = deque(maxlen=4 * MAX_STOP_CHARACTERS)

    def began(self, piece: Piece) -> Iterator[Json]:
        """How much of the prompt was cached is known only at the end."""
        usage = {"input_tokens": len(piece.sample.prompt_token_ids or piece.prompt)}
        message = self._message() | {"usage": usage | {"output_tokens": 0}}
        yield {"type": "message_start", "message": message}

    def note(self, piece: Piece) -> None:
        self._finish_reason = piece.sample.finish_reason or self._finish_reason
        self._last_tokens += piece.sample.token_ids

    def opened(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def extended(self, block: Block, delta: str) -> Iterator[Json]:
        if block.kind not in self._hidden:
            kind, key = _DELTAS[block.kind]
            change = {"type": kind, key: delta}
            yield {"type": "content_block_delta", "index": block.index, "delta": change}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield ending | self.generation.versions()
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        content = [self._content(block) for block in self.blocks]
        return self._message() | self._ending() | {"content": content, "usage": self._usage()}

    def _message(self) -> Json:
        generation = self.generation
        return {
            **{"id": generation.id, "type": "message", "role": "assistant", "content": []},
            **{"model": generation.model, "stop_reason": None, "stop_sequence": None},
            **generation.versions(),
        }

    def _content(self, block: Block) -> Json:
        text = "" if block.kind in self._hidden else block.text
        if block.kind is Kind.CALL:
            call, arguments = block.call, json.loads(text or "{}")
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if block.kind is Kind.REASONING:
            return {"type": "thinking", "thinking": text, "signature": ""}
        return {"type": "text", "text": text}

    def _ending(self) -> Json:
        reason, sequence = _STOP_REASONS[self._finish_reason], None
        if self._finish_reason is FinishReason.STOP:
            if any(block.kind is Kind.CALL for block in self.blocks):
                reason = "tool_use"
            elif sequence := self._stop_sequence():
                reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_sequence(self) -> str | None:
        """Of those that end inside the last token, the one that begins first."""
        if not self._stops:
            return None
        tokens = [self._token_text.raw(token) for token in self._last_tokens]
        text, found = b"".join(tokens), []
        for stop in self._stops:
            earliest = len(text) - len(tokens[-1]) - len(stop.encode()) + 1
            if (at := text.find(stop.encode(), max(0, earliest))) >= 0:
                found.append((at, stop))
        return min(found)[1] if found else None

    def _usage(self) -> Json:
        usage = self.generation.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }
