"""The parts of a weight update."""

import enum
from dataclasses import dataclass


class DType(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT64 = "int64"


class InFlight(enum.StrEnum):
    """What a commit does to the samples that are being generated."""

    KEEP = "keep"
    RECOMPUTE = "recompute"
    DRAIN = "drain"
    ABORT = "abort"
