"""Bytes as JSON. A large body is measured first, since three bytes of it can become a hundred."""

import asyncio
from typing import Any

import pydantic_core

from rollout_grpc.core import limits
from rollout_grpc.server.http.errors import RequestError

# Each lies above what the limits on messages, stop strings and token ids allow together.
MAX_CONTAINERS = 8 * limits.MAX_MESSAGES
MAX_STRINGS = 32 * limits.MAX_MESSAGES
MAX_VALUES = limits.MAX_TOKENS + MAX_STRINGS

# However a body of this size is made up, parsing it is quick.
_SMALL_BYTES = 64 << 10


async def parse(body: bytes) -> Any:
    if len(body) <= _SMALL_BYTES:
        return _parse(body)
    await asyncio.to_thread(_check_bulk, body)
    return await asyncio.to_thread(_parse, body)


def _parse(body: bytes) -> Any:
    """Python's JSON parser lets through NaN and halves of surrogate pairs, and this one not."""
    try:
        return pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _check_bulk(body: bytes) -> None:
    # Without these two escapes, every quote begins or ends a string.
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    _check(plain.count(b'"') // 2, MAX_STRINGS, "strings")
    outside = b"".join(plain.split(b'"')[::2])
    _check(outside.count(b"[") + outside.count(b"{"), MAX_CONTAINERS, "lists and objects")
    _check(outside.count(b",") + 1, MAX_VALUES, "values")


def _check(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise RequestError(
            f"The body has {count:,} {unit}, but the limit is {limit:,}. Send less in one request."
        )
