"""Measures a large message before it is parsed, since two bytes of it can become fifty."""

import functools
from collections import Counter
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from rollout_grpc.core import limits

# However a message of this size is made up, parsing it is quick.
_SMALL_BYTES = 1 << 20
# Above what the limits on messages, images and stop strings allow together.
_MAX_ENTRIES = 8 * limits.MAX_MESSAGES
_MAX_ID_BYTES = 5 * (limits.MAX_TOKENS + limits.MAX_STOP_TOKENS)
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def check_bulk(raw: bytes, kind: Descriptor) -> None:
    if len(raw) <= _SMALL_BYTES:
        return
    id_bytes = 0
    for count, (field, size) in enumerate(_entries(memoryview(raw), kind), 1):
        id_bytes += size if field and field.type == field.TYPE_UINT32 else 0
        if count > _MAX_ENTRIES or id_bytes > _MAX_ID_BYTES:
            name = field.name if field else kind.name
            limits.check_limit(name, id_bytes, _MAX_ID_BYTES, "bytes of ids", "Shorten it.")
            limits.check_limit(name, count, _MAX_ENTRIES, "or more entries", "Shorten it.")


def check_parts(raw: bytes, kind: Descriptor, most: int) -> None:
    """Bounds how often each field occurs. It skips the innermost messages, to stay quick."""
    if len(raw) <= _SMALL_BYTES:
        return
    counts: Counter[str] = Counter()
    for field, _ in _entries(memoryview(raw), kind, innermost=False):
        name = field.name if field else kind.name
        counts[name] += 1
        if counts[name] > most:
            limits.check_limit(name, counts[name], most, "or more entries", "Split it.")


def _entries(
    raw: memoryview, kind: Descriptor, *, innermost: bool = True
) -> Iterator[tuple[FieldDescriptor | None, int]]:
    """Each occurrence of a field, at any depth, with the size of its content."""
    at = 0
    while at < len(raw):
        tag, at = _varint(raw, at)
        field, form = kind.fields_by_number.get(min(tag >> 3, 1 << 29)), tag & 7
        if form == _DELIMITED:
            size, at = _varint(raw, at)
        elif form == _VARINT:
            size = _varint(raw, at)[1] - at
        elif form in _FIXED_SIZES:
            size = _FIXED_SIZES[form]
        else:
            raise DecodeError(f"A field has the wire type {form}.")
        if at + size > len(raw):
            raise DecodeError("A field does not end.")
        yield field, size
        inner = field.message_type if field and form == _DELIMITED else None
        if inner and (innermost or _holds_messages(inner)):
            yield from _entries(raw[at : at + size], inner, innermost=innermost)
        at += size


@functools.cache
def _holds_messages(kind: Descriptor) -> bool:
    return any(field.message_type for field in kind.fields)


def _varint(raw: memoryview, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    number = 0
    for place, byte in enumerate(raw[at : at + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, at + place + 1
    raise DecodeError("A number does not end.")
