"""The C structures and entry points, field for field."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int64, c_void_p

import torch

LORA_ROWS = 4
KINDS = {"attention": 0, "silu": 1, "gelu_tanh": 2}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    _fields_ = _fields(c_void_p, "weight bias halves") + _fields(
        c_int64, "outputs inputs module first"
    )


class Factors(Structure):
    _fields_ = (
        _fields(c_void_p, "a b") + _fields(c_int64, "rank outputs") + _fields(c_float, "scale")
    )


class Adapters(Structure):
    _fields_ = _fields(c_void_p, "tiles") + _fields(c_int64, "count")


class Norm(Structure):
    _fields_ = (
        _fields(c_void_p, "weight") + _fields(c_int64, "size") + _fields(c_float, "epsilon offset")
    )


class Rotary(Structure):
    _fields_ = _fields(c_int64, "pairs adjacent width second")


class Batch(Structure):
    _fields_ = _fields(c_int64, "rows longest") + _fields(
        c_void_p, "slots slot_offsets positions writes"
    )


class Attention(Structure):
    _fields_ = (
        _fields(c_void_p, "keys values sinks")
        + _fields(c_int64, "heads kv_heads key_size value_size window")
        + _fields(c_float, "scale softcap")
    )


class Block(Structure):
    _fields_ = (
        _fields(c_int64, "kind residual")
        + _fields(Norm, "before after")
        + _fields(Linear * 3, "inputs")
        + _fields(Linear, "output")
        + _fields(Norm, "query_norm key_norm")
        + _fields(Rotary, "rotary")
        + _fields(Attention, "attention")
    )


class Routing(Structure):
    _fields_ = (
        _fields(c_int64, "rows per_row experts")
        + _fields(c_void_p, "chosen shares room")
        + _fields(c_int64, "count held")
        + _fields(c_void_p, "runs places sources interleaved")
    )


class Scan(Structure):
    _fields_ = _fields(
        c_void_p, "states query key value decay beta out first_rows counts sources targets"
    ) + _fields(c_int64, "spans heads key_heads key_size value_size")


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    batch, linear, adapters = POINTER(Batch), POINTER(Linear), POINTER(Adapters)
    routing = POINTER(Routing)
    entry_points: dict[str, tuple[type | None, list[type]]] = {
        "scan": (None, [POINTER(Scan), c_int64]),
        "scratch_bytes": (c_int64, [batch]),
        "interleaved_bytes": (c_int64, [c_int64, c_int64]),
        "activation_bytes": (c_int64, [c_int64, c_int64]),
        "linear": (None, [linear, *[c_void_p] * 3, *[c_int64] * 3]),
        "routing_bytes": (c_int64, [routing, c_int64]),
        "experts_up": (None, [linear, routing, c_void_p, c_void_p, c_int64]),
        "experts_down": (None, [linear, routing, c_int64, *[c_void_p] * 3, c_int64]),
        "adapt": (None, [adapters, linear, c_void_p, c_void_p, c_int64]),
        "norm": (None, [POINTER(Norm), c_void_p, c_void_p, c_int64, c_int64]),
        "halve": (c_int64, [c_void_p, c_void_p, c_int64, c_int64]),
        "attention": (None, [POINTER(Attention), batch, *[c_void_p] * 5, c_int64]),
        "blocks": (
            None,
            [
                POINTER(Block),
                c_int64,
                c_void_p,
                batch,
                c_void_p,
                adapters,
                *[c_void_p] * 2,
                *[c_int64] * 3,
            ],
        ),
    }
    for name, (result, arguments) in entry_points.items():
        function = getattr(library, f"rollout_{name}")
        function.restype, function.argtypes = result, arguments
    return library
