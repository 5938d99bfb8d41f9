"""A reply as a response, and as the events that build one."""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Iterator

from rollout_grpc.core.generation import FinishReason
from rollout_grpc.server.http import logprobs
from rollout_grpc.server.http.chat.answer import Answer
from rollout_grpc.server.http.chat.blocks import Block, BlockWriter, Kind
from rollout_grpc.server.http.generation import Piece
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.responses.schemas import ResponsesRequest
from rollout_grpc.tokenization.token_text import TokenText

_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_EVENTS = {
    Kind.REASONING: "reasoning_text",
    Kind.TEXT: "output_text",
    Kind.CALL: "function_call_arguments",
}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "tool_choice", "tools", "top_logprobs", "top_p"),
}


class ResponseWriter(BlockWriter):
    def __init__(self, answer: Answer, body: ResponsesRequest, token_text: TokenText) -> None:
        super().__init__(answer)
        self._request, self._token_text = body, token_text
        self._with_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        self._reply, self._numbers = secrets.token_hex(12), itertools.count()
        self._finish_reason: FinishReason | None = None
        self._unsent: list[Json] = []
        self._logprobs: dict[int, list[Json]] = defaultdict(list)
        """A text block has those of its tokens, and of any others since the text before it."""

    def began(self, piece: Piece) -> Iterator[Json]:
        response = self._response("in_progress")
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def note(self, piece: Piece) -> None:
        self._finish_reason, spelling = piece.sample.finish_reason, self._token_text
        if self._with_logprobs:
            self._unsent += logprobs.for_chat(piece.sample, spelling.text, spelling)["content"]

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.kind is not Kind.CALL:
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind is not Kind.CALL:
            yield self._event("content_part.added", part=self._part(block), **self._place(block))

    def extended(self, block: Block, delta: str) -> Iterator[Json]:
        fields = {"logprobs": self._take_logprobs(block)} if block.kind is Kind.TEXT else {}
        name = f"{_EVENTS[block.kind]}.delta"
        yield self._event(name, delta=delta, **fields, **self._place(block))

    def closed(self, block: Block) -> Iterator[Json]:
        name, place = f"{_EVENTS[block.kind]}.done", self._place(block)
        if block.kind is Kind.CALL:
            yield self._event(name, name=block.call.name, arguments=block.text, **place)
        else:
            fields = {}
            if block.kind is Kind.TEXT:
                self._take_logprobs(block)
                fields["logprobs"] = self._logprobs[block.index]
            yield self._event(name, text=block.text, **fields, **place)
            yield self._event("content_part.done", part=self._part(block), **place)
        item = self._item(block, self._status_of(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ended(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def whole(self) -> Json:
        stopped, usage = self._finish_reason is FinishReason.STOP, self.generation.usage()
        response = self._response("completed" if stopped else "incomplete")
        if self._finish_reason is FinishReason.LENGTH:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["output"] = [self._item(block, self._status_of(block)) for block in self.blocks]
        response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.generation.reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }
        return response

    def _response(self, status: str) -> Json:
        generation = self.generation
        return {
            **{"id": generation.id, "object": "response", "created_at": generation.created},
            **{"model": generation.model, "status": status, "output": [], "store": False},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._request.model_dump(include=_ECHOED),
            "text": self._request.text.model_dump(by_alias=True, exclude_unset=True),
            **generation.versions(),
        }

    def _status_of(self, block: Block) -> str:
        """A call that was cut short is text."""
        was_cut = self._finish_reason not in (None, FinishReason.STOP)
        is_last_text = block.kind is Kind.TEXT and block is self.blocks[-1]
        return "incomplete" if was_cut and is_last_text else "completed"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._id(block), "status": status}
        if block.kind is Kind.CALL:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _EVENTS[block.kind], "text": block.text}
        if block.kind is Kind.TEXT:
            part |= {"annotations": [], "logprobs": self._logprobs[block.index]}
        return part

    def _take_logprobs(self, block: Block) -> list[Json]:
        taken, self._unsent = self._unsent, []
        self._logprobs[block.index] += taken
        return taken

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._reply}_{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind is Kind.CALL else place | {"content_index": 0}

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
