"""Triton kernels for attention over a table with one cache slot for each token.

The heads that share a key head become rows of one product, so that they read its keys once. Sizes
are padded to powers of two, and no slot is read that the table does not give to the sequence.
"""

import triton
import triton.language as tl

# A running maximum starts here and not at -inf, so that a tile which a row cannot see adds zeros.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _padded(size: tl.constexpr) -> tl.tensor:
    return tl.arange(0, triton.next_power_of_2(size) if size > 16 else 16)


@triton.jit
def _load_rows(starts: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    columns = _padded(SIZE)[None, :]
    return tl.load(starts[:, None] + columns, wanted[:, None] & (columns < SIZE), other=0.0)


@triton.jit
def _store_rows(starts: tl.tensor, wanted: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = _padded(SIZE)[None, :]
    tl.store(starts[:, None] + columns, rows, wanted[:, None] & (columns < SIZE))


@triton.jit(do_not_specialize=["writes", "rows"])
def write_cache(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    writes: tl.tensor,
    rows: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program copies `BLOCK` heads into their slots. A row whose slot is negative is left out."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, head = index // KV_HEADS, index % KV_HEADS
    slot = tl.load(writes + row, row < rows, other=-1)
    place, wanted = slot * KV_HEADS + head, slot >= 0
    new_keys = _load_rows(key + row * key_row_stride + head * key_head_stride, wanted, KEY_SIZE)
    _store_rows(keys + place * KEY_SIZE, wanted, new_keys, KEY_SIZE)
    sources = value + row * value_row_stride + head * value_head_stride
    new_values = _load_rows(sources, wanted, VALUE_SIZE)
    _store_rows(values + place * VALUE_SIZE, wanted, new_values, VALUE_SIZE)


@triton.jit
def _attend(
    queries: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax over the keys from `start` to `stop`, in tiles with fixed boundaries.

    Gives each query's highest score, and its sums of weights and of weighted values.
    """
    highest = tl.full(positions.shape, _LOWEST, tl.float32)
    total = tl.zeros(positions.shape, tl.float32)
    weighted = tl.zeros((positions.shape[0], _padded(VALUE_SIZE).shape[0]), tl.float32)
    # Counting from a bound that was loaded, the compiler would lose the loads' alignment.
    for index in range(tl.cdiv(stop, KEYS) - start // KEYS):
        at = (start // KEYS + index) * KEYS + tl.arange(0, KEYS)
        cached = (at >= start) & (at < stop) if WINDOW else at < stop
        slot = tl.load(slots + at, cached, other=0).to(tl.int64)
        tile = _load_rows(keys + slot * (KV_HEADS * KEY_SIZE), cached, KEY_SIZE)
        scores = tl.dot(queries, tl.trans(tile), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        visible = at[None, :] <= positions[:, None]
        if WINDOW:
            visible &= at[None, :] > positions[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        highest, total = higher, total * kept + tl.sum(weights, 1)
        tile = _load_rows(values + slot * (KV_HEADS * VALUE_SIZE), cached, VALUE_SIZE)
        weighted *= kept[:, None]
        weighted = tl.dot(weights.to(tile.dtype), tile, weighted, input_precision="ieee")
    return highest, total, weighted


@triton.jit(do_not_specialize=["tiles", "table_width"])
def prefill(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    table_width: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one key head of one tile: `(first row, rows, first position, table row)`."""
    tile, kv_head = tiles + 4 * (tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    count, first = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    token, head = tl.arange(0, QUERIES) // GROUP, kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    row, wanted = tl.load(tile).to(tl.int32) + token, token < count
    sources = query + row.to(tl.int64) * row_stride + head.to(tl.int64) * head_stride
    highest, total, weighted = _attend(
        _load_rows(sources, wanted, KEY_SIZE),
        first + tl.minimum(token, count - 1),
        keys + kv_head * KEY_SIZE,
        values + kv_head * VALUE_SIZE,
        table + tl.load(tile + 3) * table_width,
        tl.maximum(first + 1 - WINDOW, 0) if WINDOW else 0,
        first + count,
        scale,
        KV_HEADS,
        KEY_SIZE,
        VALUE_SIZE,
        WINDOW,
        SOFTCAP,
        KEYS,
    )
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - highest)
    place = (row * (KV_HEADS * GROUP) + head).to(tl.int64)
    _store_rows(out + place * VALUE_SIZE, wanted, weighted / total[:, None], VALUE_SIZE)


@triton.jit(
    do_not_specialize=[
        *("rows", "positions", "table_rows", "shared", "sharers", "ends"),
        *("count", "splits", "table_width"),
    ]
)
def decode(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table_rows: tl.tensor,
    shared: tl.tensor,
    sharers: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    table_width: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Attends to each split of `count` contexts apart. Any number of programs can share the work.

    Each sequence computes its last few splits, and `ends` is their running total. It computes those
    below `shared` for `sharers` sequences at once: itself, and the ones after it.
    """
    tl.static_assert(SPLIT % KEYS == 0)
    items = tl.load(ends + count - 1).to(tl.int32)
    for work in range(tl.program_id(0), items * KV_HEADS, tl.num_programs(0)):
        item, kv_head = work // KV_HEADS, work % KV_HEADS
        owner = _first_above(ends, count, item)
        last_split = tl.load(positions + owner) // SPLIT
        split = (last_split + 1 + item - tl.load(ends + owner)).to(tl.int32)
        members = tl.where(split < tl.load(shared + owner), tl.load(sharers + owner), 1)
        member = tl.arange(0, QUERIES) // GROUP
        head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
        wanted, sequence = member < members, owner + tl.minimum(member, members - 1)
        position, row = tl.load(positions + sequence).to(tl.int32), tl.load(rows + sequence)
        start = split * SPLIT
        stop = tl.minimum(start + SPLIT, tl.max(position) + 1)
        if WINDOW:
            start = tl.maximum(start, tl.min(position) + 1 - WINDOW)
        sources = query + row * row_stride + head.to(tl.int64) * head_stride
        highest, total, weighted = _attend(
            _load_rows(sources, wanted, KEY_SIZE),
            position,
            keys + kv_head * KEY_SIZE,
            values + kv_head * VALUE_SIZE,
            table + tl.load(table_rows + owner) * table_width,
            start,
            stop,
            scale,
            KV_HEADS,
            KEY_SIZE,
            VALUE_SIZE,
            WINDOW,
            SOFTCAP,
            KEYS,
        )
        total = tl.where(total == 0, 1.0, total)
        place = (sequence * splits + split) * (KV_HEADS * GROUP) + head
        tl.store(log_totals + place, highest + tl.log(total), wanted)
        _store_rows(partials + place * VALUE_SIZE, wanted, weighted / total[:, None], VALUE_SIZE)


@triton.jit
def _first_above(ascending: tl.tensor, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    low, high = count * 0, count - 1
    while low < high:
        middle = (low + high) // 2
        above = tl.load(ascending + middle) > value
        low, high = tl.where(above, low, middle + 1), tl.where(above, middle, high)
    return low


@triton.jit(do_not_specialize=["rows", "positions", "splits"])
def merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
) -> None:
    """Joins one sequence's splits, for some heads. At a negative position it gives zeros."""
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    columns, length = _padded(VALUE_SIZE), tl.load(positions + sequence).to(tl.int32) + 1
    highest = tl.full((HEAD_BLOCK,), _LOWEST, tl.float32)
    total = tl.zeros((HEAD_BLOCK,), tl.float32)
    if sinks is not None:
        highest = tl.load(sinks + head, head < HEADS, other=0.0).to(tl.float32)
        total += 1.0
    weighted = tl.zeros((HEAD_BLOCK, columns.shape[0]), tl.float32)
    stop = tl.cdiv(length, SPLIT)
    for first in range(tl.maximum(length - WINDOW, 0) // SPLIT if WINDOW else 0, stop, SPLIT_BLOCK):
        split = first + tl.arange(0, SPLIT_BLOCK)[:, None]
        place = (sequence * splits + split) * HEADS + head[None, :]
        wanted = (split < stop) & (head < HEADS)[None, :]
        logs = tl.load(log_totals + place, wanted, other=float("-inf"))
        sources = partials + place[:, :, None] * VALUE_SIZE + columns[None, None, :]
        parts = tl.load(sources, wanted[:, :, None] & (columns < VALUE_SIZE), other=0.0)
        higher = tl.maximum(highest, tl.max(logs, 0))
        weights, kept = tl.exp(logs - higher[None, :]), tl.exp(highest - higher)
        highest, total = higher, total * kept + tl.sum(weights, 0)
        weighted = weighted * kept[:, None] + tl.sum(weights[:, :, None] * parts, 0)
    targets = out + (tl.load(rows + sequence) * HEADS + head) * VALUE_SIZE
    total = tl.where(total == 0, 1.0, total)
    _store_rows(targets, head < HEADS, weighted / total[:, None], VALUE_SIZE)
