"""Sampling in Triton. Each row has programs of its own, so no neighbour can change its result.

A token's *gap* is how far its logit lies below the row's highest, divided by the temperature. Its
weight is `exp(-gap)`. Its *key* is an int64 with the gap's bits above its id, so keys ascend as
probability falls, and no two are equal. Truncation searches among keys, and sorts nothing.
"""

import triton
import triton.language as tl

from rollout_grpc.sampling import logits as portable

# The columns of `table`, which has one row of float32 for each row of logits.
TEMPERATURE = tl.constexpr(0)
GREEDY = tl.constexpr(1)
BLOCK_UNIFORM = tl.constexpr(2)
TOKEN_UNIFORM = tl.constexpr(3)
MAX_GAP = tl.constexpr(4)  # From min-p. Finite, so that no impossible token is a candidate.
TOP_K = tl.constexpr(5)  # 0 for none.
TOP_P = tl.constexpr(6)
WANTS_MASK = tl.constexpr(7)
PENALTY = tl.constexpr(8)
# These are -1 for none.
KEYS_ROW = tl.constexpr(9)
SEEN_ROW = tl.constexpr(10)
NEWLY_SEEN = tl.constexpr(11)
FORCED = tl.constexpr(12)
COLUMNS = tl.constexpr(13)

# The columns of `results`.
LOGPROB = tl.constexpr(0)
PEAK = tl.constexpr(1)
LOG_TOTAL = tl.constexpr(2)
LAST_GAP = tl.constexpr(3)  # No survivor of truncation has a larger one.
SURVIVORS = tl.constexpr(4)
RESULTS = tl.constexpr(5)

BLOCK = tl.constexpr(portable.BLOCK)
BLOCKS_PER_PROGRAM = tl.constexpr(16)
WARPS = 8
_TILE = tl.constexpr(512)
_BIN_BITS = tl.constexpr(4)
_BINS = tl.constexpr(16)
_ID_BITS = tl.constexpr(32)
_INF = tl.constexpr(float("inf"))


@triton.jit
def summarise(
    logits: tl.tensor,
    table: tl.tensor,
    seen: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Applies the penalty in place. Notes each block's highest logit, and its mass beside that.

    `seen` has a bit for each token. `summaries` is `[rows, 2, BLOCKS]`.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    table += row * COLUMNS
    summaries += row * 2 * BLOCKS
    blocks = tl.program_id(1) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    scores = tl.load(logits + ids, ids < VOCAB, -_INF)

    seen_row = tl.load(table + SEEN_ROW).to(tl.int64)
    if seen_row >= 0:
        seen += seen_row * ((VOCAB + 31) // 32)
        newest = tl.load(table + NEWLY_SEEN).to(tl.int32)
        if tl.program_id(1) == 0:  # For later steps. In this one, it may be read before or after.
            tl.atomic_or(seen + (newest >> 5), 1 << (newest & 31), sem="relaxed")
        words = tl.load(seen + (ids >> 5), ids < VOCAB, 0)
        is_seen = (((words >> (ids & 31)) & 1) != 0) | (ids == newest)
        penalty = tl.load(table + PENALTY)
        penalised = tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty)
        scores = tl.where(is_seen, penalised, scores)
        tl.store(logits + ids, scores, is_seen)

    peaks = tl.max(scores, 1)
    finite_peaks = tl.where(peaks == -_INF, 0.0, peaks)
    gaps = _gap(scores, finite_peaks[:, None], tl.load(table + TEMPERATURE))
    tl.store(summaries + blocks, peaks, blocks * BLOCK < VOCAB)
    tl.store(summaries + BLOCKS + blocks, tl.sum(tl.exp(-gaps), 1), blocks * BLOCK < VOCAB)


@triton.jit
def sample(
    logits: tl.tensor,
    table: tl.tensor,
    summaries: tl.tensor,
    keys: tl.tensor,
    token_ids: tl.tensor,
    results: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Picks each row's token. A row that wants its mask leaves its survivors first in `keys`."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    table += row * COLUMNS
    summaries += row * 2 * BLOCKS
    results += row * RESULTS
    temperature = tl.load(table + TEMPERATURE)
    keys_row = tl.load(table + KEYS_ROW).to(tl.int64)

    blocks = tl.arange(0, BLOCKS)
    peaks = tl.load(summaries + blocks, blocks * BLOCK < VOCAB, -_INF)
    peak = tl.max(peaks, 0)
    block_gaps = _gap(peaks, peak, temperature)
    masses = tl.load(summaries + BLOCKS + blocks, blocks * BLOCK < VOCAB, 0.0) * tl.exp(-block_gaps)
    total = tl.sum(masses, 0)
    last_gap = tl.full((), _INF, tl.float32)
    survivors = tl.full((), 0, tl.float32)
    token = tl.load(table + FORCED).to(tl.int32)

    # The total of a row that is no distribution is NaN. Such a row is not searched.
    if (keys_row >= 0) & (total > 0):
        keys += keys_row * VOCAB
        count, last_gap = _truncate(logits, table, keys, peak, block_gaps, VOCAB, BLOCKS)
        survivors, total = _measure(keys, count, _key(0.0, 0), _last_key(last_gap))
        token = _pick_by_rank(table, keys, count, _last_key(last_gap), survivors, total)
        if tl.load(table + WANTS_MASK) != 0:
            _collect(logits, keys, peak, temperature, last_gap, last_gap, VOCAB)
    elif token < 0:
        greedy = tl.load(table + GREEDY) != 0  # Its uniforms are 0.
        masses = tl.where(greedy, (block_gaps == 0).to(tl.float32), masses)
        first = _invert(masses, tl.load(table + BLOCK_UNIFORM) * total) * BLOCK
        ids = first + tl.arange(0, BLOCK)
        gaps = _gap(tl.load(logits + ids, ids < VOCAB, -_INF), peak, temperature)
        weights = tl.where(greedy, (gaps == 0).to(tl.float32), tl.exp(-gaps))
        token = first + _invert(weights, tl.load(table + TOKEN_UNIFORM) * tl.sum(weights, 0))

    log_total = tl.log(total)
    tl.store(token_ids + row, token)
    tl.store(results + LOGPROB, 0.0 - _gap(tl.load(logits + token), peak, temperature) - log_total)
    tl.store(results + PEAK, peak)
    tl.store(results + LOG_TOTAL, log_total)
    tl.store(results + LAST_GAP, last_gap)
    tl.store(results + SURVIVORS, survivors)


@triton.jit
def _truncate(
    logits: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    peak: tl.tensor,
    block_gaps: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists the tokens that may survive. Gives their count, and the largest gap that does."""
    top_k = tl.load(table + TOP_K)
    top_p = tl.load(table + TOP_P)
    last_gap = tl.load(table + MAX_GAP)
    first = _key(0.0, 0)
    block_count: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK

    # A cheap bound on the survivors' gaps keeps the list short.
    bound = last_gap
    if top_k == 0:
        if top_p < 1:  # All tokens beyond this weigh less, together, than top-p leaves out.
            bound = tl.minimum(bound, tl.log(VOCAB / (1 - top_p)))
    elif top_k <= block_count:  # Each of the k best blocks has a token that is within this.
        blocks = tl.arange(0, BLOCKS)
        tl.store(keys + blocks, _key(block_gaps, blocks), blocks < block_count)
        tl.debug_barrier()
        bound = _gap_of(_search(keys, block_count, first, _last_key(bound), top_k - 1, False))
        listed, _ = _measure(keys, block_count, first, _last_key(bound))
        bound = tl.where(listed < top_k, last_gap, bound)
    temperature = tl.load(table + TEMPERATURE)
    count, total = _collect(logits, keys, peak, temperature, bound, last_gap, VOCAB)

    if top_k > 0:
        last_gap = _gap_of(_search(keys, count, first, _last_key(bound), top_k - 1, False))
        _, total = _measure(keys, count, first, _last_key(last_gap))
    if top_p < 1:
        last = _last_key(tl.minimum(bound, last_gap))
        last_gap = _gap_of(_search(keys, count, first, last, top_p * total, True))
    return count, last_gap


@triton.jit
def _pick_by_rank(
    table: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    last: tl.tensor,
    survivors: tl.tensor,
    mass: tl.tensor,
) -> tl.tensor:
    """As the portable sampler does: a block of the survivors in order, and then a token in it."""
    first = _key(0.0, 0)
    if survivors > BLOCK:
        inside = _search(keys, count, first, last, tl.load(table + BLOCK_UNIFORM) * mass, True)
        rank, _ = _measure(keys, count, first, inside - 1)
        first = _search(keys, count, first, inside, tl.floor(rank * (1 / BLOCK)) * BLOCK, False)
        last = _search(keys, count, first, last, tl.full((), BLOCK - 1, tl.float32), False)
        _, mass = _measure(keys, count, first, last)
    target = tl.load(table + TOKEN_UNIFORM) * mass
    return _search(keys, count, first, last, target, True).to(tl.int32)


@triton.jit
def _collect(
    logits: tl.tensor,
    keys: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    bound: tl.tensor,
    last_gap: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists the keys with gaps up to `bound`. Gives their count, and the mass up to `last_gap`."""
    count = tl.full((), 0, tl.int32)
    masses = tl.full((4 * _TILE,), 0, tl.float32)
    tl.debug_barrier()  # Other threads may still be reading the list.
    for start in range(0, VOCAB, 4 * _TILE):
        ids = start + tl.arange(0, 4 * _TILE)
        gaps = _gap(tl.load(logits + ids, ids < VOCAB, -_INF), peak, temperature)
        masses += tl.where(gaps <= last_gap, tl.exp(-gaps), 0.0)
        kept = (gaps <= bound).to(tl.int32)
        tl.store(keys + count + tl.cumsum(kept, 0) - 1, _key(gaps, ids), gaps <= bound)
        count += tl.sum(kept, 0)
    tl.debug_barrier()
    return count, tl.sum(masses, 0)


@triton.jit
def _measure(
    keys: tl.tensor, count: tl.tensor, first: tl.tensor, last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the mass of the keys from `first` to `last`, both included."""
    numbers = tl.full((_TILE,), 0, tl.float32)
    masses = tl.full((_TILE,), 0, tl.float32)
    start = tl.full((), 0, tl.int32)
    while start < count:
        places = start + tl.arange(0, _TILE)
        key = tl.load(keys + places, places < count, -1)
        inside = (key >= first) & (key <= last)
        numbers += inside.to(tl.float32)
        masses += tl.where(inside, tl.exp(-_gap_of(key)), 0.0)
        start += _TILE
    return tl.sum(numbers, 0), tl.sum(masses, 0)


@triton.jit
def _search(
    keys: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """The key at which the running number, or mass, from `first` on exceeds `target`.

    If none up to `last` does, the last that adds anything. Each round sorts the range into bins
    and keeps one, less the ends of the range that held no key.
    """
    bins = tl.arange(0, _BINS)
    while first < last:
        exponent = ((last - first).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        shift = tl.maximum(exponent + 1 - _BIN_BITS, 0).to(tl.int64)
        sums = tl.full((_BINS, _TILE), 0, tl.float32)
        least = tl.broadcast_to(last, (1, _TILE))
        most = tl.broadcast_to(first, (1, _TILE))
        start = tl.full((), 0, tl.int32)
        while start < count:
            places = start + tl.arange(0, _TILE)[None, :]
            key = tl.load(keys + places, places < count, -1)
            inside = (key >= first) & (key <= last)
            own_bin = tl.where(inside, ((key - first) >> shift).to(tl.int32), -1)
            amount = tl.exp(-_gap_of(key)) if BY_MASS else 1.0
            sums += tl.where(own_bin == bins[:, None], amount, 0.0)
            least = tl.where(inside & (key < least), key, least)
            most = tl.where(inside & (key > most), key, most)
            start += _TILE
        totals = tl.sum(sums, 1)
        chosen = _invert(totals, target)
        target -= tl.sum(tl.where(bins < chosen, totals, 0.0), 0)
        last = tl.minimum(first + ((chosen + 1).to(tl.int64) << shift) - 1, tl.max(most))
        first = tl.maximum(first + (chosen.to(tl.int64) << shift), tl.min(least))
    return first


@triton.jit
def _invert(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Where the running sum exceeds `target`. Whatever the rounding, not at a weight of 0."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), places, last), 0)


@triton.jit
def _gap(scores: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Rounded as torch rounds it, so that the same tokens tie. Never -0, whose key is negative."""
    return tl.abs(tl.div_rn(peak - scores, temperature))


@triton.jit
def _key(gap: tl.tensor, token_id: tl.tensor) -> tl.tensor:
    return (tl.cast(gap, tl.int32, bitcast=True).to(tl.int64) << _ID_BITS) + token_id


@triton.jit
def _last_key(gap: tl.tensor) -> tl.tensor:
    """No token with this gap comes after it, so all that tie with a survivor survive."""
    return _key(gap, 0x7FFFFFFF)


@triton.jit
def _gap_of(key: tl.tensor) -> tl.tensor:
    return (key >> _ID_BITS).to(tl.int32).to(tl.float32, bitcast=True)
