"""Norms, rotary embeddings and gated activations, each as one Triton kernel.

They take views of a fused projection as they are. They round wherever transformers' own operators
do, since a trainer's logprobs come from those.
"""

import torch
import triton
import triton.language as tl

from rollout_grpc.ops.parts import RmsNorm

_BLOCK_ELEMENTS = 2048


def rms_norm(x: torch.Tensor, weight: torch.Tensor, norm: RmsNorm) -> torch.Tensor:
    """`x` has up to four dimensions. A leading one of them may cost a copy."""
    out, size = x.new_empty(x.shape), x.shape[-1]
    x = _unit_stride(x.flatten(0, -3) if x.ndim > 3 else x.reshape(-1, 1, size))
    vectors, width = len(x) * x.shape[1], triton.next_power_of_2(size)
    block = max(1, _BLOCK_ELEMENTS // width)
    _rms_norm[(triton.cdiv(vectors, block),)](
        *(x, weight, out, vectors, x.shape[1], *x.stride()[:2], *norm, size, width, block),
        num_warps=min(16, max(4, width // 1024)),
    )
    return out


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turns `[1, heads, rows, size]` queries and keys by `[1, rows, size]` angles."""
    query, key = _unit_stride(query), _unit_stride(key)
    (_, heads, rows, size), kv_heads = query.shape, key.shape[1]
    out = query.new_empty((1, rows, heads + kv_heads, size))
    width = triton.next_power_of_2(size // 2)
    block = max(1, _BLOCK_ELEMENTS // 2 // width)
    _rotate[(triton.cdiv(rows * (heads + kv_heads), block),)](
        *(query, key, cos.contiguous(), sin.contiguous(), out, rows),
        *(*query.stride()[1:3], *key.stride()[1:3], heads, kv_heads, size // 2, width, block),
    )
    out = out.transpose(1, 2)
    return out[:, :heads], out[:, heads:]


def gated(gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
    """`activation(gate) * up`"""
    out, size = gate.new_empty(gate.shape), gate.shape[-1]
    gate, up = (_unit_stride(x.reshape(-1, size)) for x in (gate, up))
    _gated[(triton.cdiv(out.numel(), _BLOCK_ELEMENTS),)](
        *(gate, up, out, len(gate), gate.stride(0), up.stride(0)),
        *({"silu": False, "gelu_tanh": True}[activation], size, _BLOCK_ELEMENTS),
    )
    return out


def _unit_stride(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


@triton.jit
def _rounded(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["vectors", "inner"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    vectors: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    vector = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    wanted = (vector < vectors) & (column < SIZE)
    start = (vector // inner).to(tl.int64) * outer_stride
    start += (vector % inner).to(tl.int64) * inner_stride
    values = tl.load(x + start + column, wanted, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + EPS)[:, None]
    if ROUNDS_FIRST:
        values = _rounded(values, out)
    values *= OFFSET + tl.load(weight + column, column < SIZE, other=0.0).to(tl.float32)
    tl.store(out + vector.to(tl.int64) * SIZE + column, values, wanted)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, head = vector // (HEADS + KV_HEADS), vector % (HEADS + KV_HEADS)
    column = tl.arange(0, WIDTH)[None, :]
    wanted = (row < rows) & (column < HALF)
    queries = query + row * query_row_stride + head * query_head_stride + column
    keys = key + row * key_row_stride + (head - HEADS) * key_head_stride + column
    first = _either(queries, keys, head < HEADS, wanted)
    second = _either(queries + HALF, keys + HALF, head < HEADS, wanted)
    angle, targets = row * (2 * HALF) + column, out + vector * (2 * HALF) + column
    _turn(targets, first, -second, cos + angle, sin + angle, wanted)
    _turn(targets + HALF, second, first, cos + angle + HALF, sin + angle + HALF, wanted)


@triton.jit
def _either(these: tl.tensor, those: tl.tensor, choice: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    this, that = tl.load(these, wanted & choice), tl.load(those, wanted & ~choice)
    return tl.where(choice, this.to(tl.float32), that.to(tl.float32))


@triton.jit
def _turn(
    out: tl.tensor, x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor, wanted: tl.tensor
) -> None:
    along = _rounded(x * tl.load(cos, wanted).to(tl.float32), out)
    across = _rounded(y * tl.load(sin, wanted).to(tl.float32), out)
    tl.store(out, along + across, wanted)


@triton.jit(do_not_specialize=["rows"])
def _gated(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    GELU: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column = index // SIZE, index % SIZE
    x = tl.load(gate + row * gate_stride + column, row < rows, other=0.0).to(tl.float32)
    y = tl.load(up + row * up_stride + column, row < rows, other=0.0).to(tl.float32)
    # GELU's (1 + tanh(z)) / 2 is sigmoid(2 z), and the first constant is 2 sqrt(2 / pi).
    inner = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(out + index, _rounded(x * tl.sigmoid(inner), out) * y, row < rows)
