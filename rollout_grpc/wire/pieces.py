"""Where to cut a long reply into messages."""

from collections.abc import Iterable, Iterator

# About 300 KB. That is far below gRPC's limit of 4 MiB so that converting one message holds an
# event loop for only a millisecond or two.
PIECE_NUMBERS = 1 << 15


def spans(sizes: Iterable[int]) -> Iterator[slice]:
    """Groups consecutive items, of `sizes` numbers each, into one or more messages."""
    start = end = total = 0
    for size in sizes:
        if total and total + size > PIECE_NUMBERS:
            yield slice(start, end)
            start, total = end, 0
        end += 1
        total += size
    yield slice(start, end)


def even_spans(count: int) -> Iterator[slice]:
    """The same for `count` items of one number each. No items need no message."""
    for start in range(0, count, PIECE_NUMBERS):
        yield slice(start, start + PIECE_NUMBERS)
