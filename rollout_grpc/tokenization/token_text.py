"""Single tokens as text, for logprobs."""

import functools
import re
from typing import Any

_INCOMPLETE = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class TokenText:
    """Names a token as OpenAI does: as its text, or as `bytes:\\xe2\\x9c` if it is not whole."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: dict[int, tuple[str, bytes]] = {}

    def text(self, token: int) -> str:
        return self._lookup(token)[0]

    def raw(self, token: int) -> bytes:
        return self._lookup(token)[1]

    def _lookup(self, token: int) -> tuple[str, bytes]:
        if token not in self._known:
            self._known[token] = self._compute(token)
        return self._known[token]

    def _compute(self, token: int) -> tuple[str, bytes]:
        piece = None if self._tokenizer is None else self._tokenizer.convert_ids_to_tokens(token)
        if piece is None:
            return as_id(token), b""
        # Some decoders drop the space that starts a text, so something has to come before it.
        text = self._decode([*self._anchor, token]).removeprefix(self._decode(self._anchor))
        raw = text.encode()
        if _INCOMPLETE in text:
            if byte := _BYTE_TOKEN.fullmatch(piece):
                raw = bytes.fromhex(byte[1])
            elif set(piece) <= _byte_alphabet().keys():
                raw = bytes(_byte_alphabet()[character] for character in piece)
        if raw != text.encode():
            text = "bytes:" + "".join(f"\\x{value:02x}" for value in raw)
        return text, raw

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return list(self._tokenizer.encode("a", add_special_tokens=False))

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def as_id(token: int) -> str:
    return f"token_id:{token}"


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
