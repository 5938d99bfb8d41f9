"""The C structures and entry points, field for field."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int64, c_void_p

import torch


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    _fields_ = _fields(c_void_p, "weight bias") + _fields(c_int64, "outputs inputs")


class Norm(Structure):
    _fields_ = _fields(c_void_p, "weight") + _fields(c_float, "epsilon")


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


class Decoder(Structure):
    _fields_ = (
        _fields(Linear, "query key value output gate up down")
        + _fields(Norm, "attention_norm query_norm key_norm feed_forward_norm")
        + _fields(Attention, "attention")
    )


class Activations(Structure):
    _fields_ = _fields(
        c_void_p, "hidden cos sin normed queries keys values attended gates ups interleaved"
    )


class Scan(Structure):
    _fields_ = _fields(
        c_void_p, "states query key value decay beta out first_rows counts sources targets"
    ) + _fields(c_int64, "spans heads key_heads key_size value_size")


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    batch = POINTER(Batch)
    entry_points: dict[str, tuple[type | None, list[type]]] = {
        "scan": (None, [POINTER(Scan), c_int64]),
        "scratch_bytes": (c_int64, [batch]),
        "interleaved_bytes": (c_int64, [c_int64, c_int64]),
        "linear": (None, [POINTER(Linear), *[c_void_p] * 3, c_int64, c_int64]),
        "attention": (None, [POINTER(Attention), batch, *[c_void_p] * 5, c_int64]),
        "decoders": (
            None,
            [POINTER(Decoder), c_int64, batch, POINTER(Activations), c_void_p, c_int64],
        ),
    }
    for name, (result, arguments) in entry_points.items():
        function = getattr(library, f"rollout_{name}")
        function.restype, function.argtypes = result, arguments
    return library
