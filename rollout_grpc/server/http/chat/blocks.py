"""A reply as a list of blocks, which is how the Responses API and Anthropic's both give it."""

import abc
import enum
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

from fastapi import Response

from rollout_grpc.core.generation import ToolCall
from rollout_grpc.server.http.chat.answer import Answer
from rollout_grpc.server.http.events import EventStream, encode, event
from rollout_grpc.server.http.generation import Piece
from rollout_grpc.server.http.logprobs import Json


class Kind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall = field(default_factory=lambda: ToolCall("", ""))
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.deltas)


class BlockWriter(abc.ABC):
    """A dialect says which events open, extend and close a block. One is open at a time."""

    def __init__(self, answer: Answer) -> None:
        self.generation, self.blocks = answer.generation, list[Block]()
        self._answer, self._begun = answer, False

    @abc.abstractmethod
    def began(self, piece: Piece) -> Iterator[Json]: ...

    @abc.abstractmethod
    def note(self, piece: Piece) -> None:
        """Sees each piece before its blocks are written."""

    @abc.abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def extended(self, block: Block, delta: str) -> Iterator[Json]: ...

    @abc.abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def ended(self) -> Iterator[Json]: ...

    @abc.abstractmethod
    def whole(self) -> Json:
        """The reply, once it has ended."""

    async def response(self, *, stream: bool) -> Response:
        if stream:
            return EventStream(self._stream())
        (piece,) = [piece async for piece in self._answer.pieces()]
        return Response(await piece.apply(self._body), media_type="application/json")

    async def _stream(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._answer.pieces()) as pieces:
            async for piece in pieces:
                # The last events repeat the whole reply.
                if events := await piece.apply(self._write, slow=bool(piece.sample.finish_reason)):
                    yield events

    def _body(self, piece: Piece) -> bytes:
        list(self._events(piece))
        return encode(self.whole())

    def _write(self, piece: Piece) -> bytes:
        return b"".join(event(each, each["type"]) for each in self._events(piece))

    def _events(self, piece: Piece) -> Iterator[Json]:
        sample = piece.sample
        if not self._begun:
            self._begun = True
            yield from self.began(piece)
        self.note(piece)
        for kind, text in ((Kind.REASONING, sample.reasoning), (Kind.TEXT, sample.content)):
            if text:
                if not (self.blocks and self.blocks[-1].kind is kind):
                    yield from self._open(Block(kind, len(self.blocks)))
                yield from self._extend(text)
        for call in sample.tool_calls:
            yield from self._open(Block(Kind.CALL, len(self.blocks), call))
            yield from self._extend(call.arguments)
        if sample.finish_reason:
            # Agents read a reply's text without looking whether there is any.
            if all(block.kind is Kind.REASONING for block in self.blocks):
                yield from self._open(Block(Kind.TEXT, len(self.blocks)))
            yield from self.closed(self.blocks[-1])
            yield from self.ended()

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)

    def _extend(self, delta: str) -> Iterator[Json]:
        self.blocks[-1].deltas.append(delta)
        yield from self.extended(self.blocks[-1], delta)
