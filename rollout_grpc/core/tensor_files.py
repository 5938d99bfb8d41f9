"""A checkpoint's files of safetensors: which they are, and their tensors as an update's batches.

They are read, not mapped. A mapped file that its writer truncates would kill the process.
"""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from rollout_grpc.core.catalog import first_few, quoted
from rollout_grpc.core.errors import ConflictError, InvalidRequestError, RolloutError
from rollout_grpc.core.weights import Batch, Chunk, DType, SavedFile, TensorSpec

STILL_WRITTEN = "If it is still being written, try again when that has ended."

_CHUNK_BYTES = 512 << 10
_MAX_JSON_BYTES = 100_000_000  # The format's own limit on a header.
_SHARD = re.compile(r"-(\d+)-of-(\d+)\.safetensors$")
_AS_SAVED = {"F32": DType.FLOAT32, "BF16": DType.BFLOAT16, "F16": DType.FLOAT16, "I64": DType.INT64}
_CONVERTED = {"F64": "<f8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?"}


class _Entry(NamedTuple):
    start: int
    end: int
    spec: TensorSpec
    converted_from: str | None


def checkpoint_files(folder: Path, is_file: Callable[[Path], bool] = os.path.isfile) -> list[Path]:
    """In the order that transformers tries them, so that stale shards are passed over alike."""
    where = repr(str(folder))
    if is_file(single := folder / "model.safetensors"):
        return [single]
    if is_file(index := folder / "model.safetensors.index.json"):
        return _indexed(index, is_file)
    if is_file(folder / "adapter_config.json"):
        raise InvalidRequestError(
            f"{where} holds a PEFT adapter. Give the name to serve it under, as `adapter`."
        )
    # macOS leaves a hidden file beside each one that it copies.
    files = sorted(
        path for path in folder.glob("*.safetensors") if path.name[0] != "." and is_file(path)
    )
    if not files:
        raise InvalidRequestError(f"{where} has no .safetensors file. Save the model as such.")
    counts = [int(match[2]) for path in files if (match := _SHARD.search(path.name))]
    if len(counts) < max(counts, default=0):
        raise InvalidRequestError(
            f"{where} has {len(counts):,} of its {max(counts):,} shards. {STILL_WRITTEN}"
        )
    return files


def saved_file(path: Path) -> SavedFile:
    with _reading(str(path)):
        status = path.stat()
    return SavedFile(str(path), status.st_size, status.st_mtime_ns)


def read_batches(files: Sequence[SavedFile]) -> Iterator[Batch]:
    """The first declares every tensor. A batch's bytes are valid until the next is pulled."""
    if not files:
        return
    headers = []
    for saved in files:
        with _opened(saved) as file:
            headers.append(_header(file, saved.size))
    yield Batch(tuple(entry.spec for header in headers for entry in header))
    buffer, first = memoryview(bytearray(_CHUNK_BYTES)), 0
    for saved, header in zip(files, headers, strict=True):
        with _opened(saved) as file:
            for index, entry in enumerate(header, first):
                offset = 0
                for data in _pieces(file, entry, buffer):
                    yield Batch(chunks=(Chunk(index, offset, data),))
                    offset += len(data)
        first += len(header)


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with _opened(saved := saved_file(path)) as file:
        return {entry.spec.name: entry.spec.shape for entry in _header(file, saved.size)}


def _indexed(index: Path, is_file: Callable[[Path], bool]) -> list[Path]:
    """All are looked for at once, so that a missing one is not found out after gigabytes."""
    where = repr(str(index))
    with _reading(str(index)), index.open("rb") as file:
        content = json.loads(file.read(_MAX_JSON_BYTES))
    match content:
        case {"weight_map": dict(files)} if {type(name) for name in files.values()} == {str}:
            names = sorted(set(files.values()))
        case _:
            raise InvalidRequestError(f"{where} has no weight_map from tensors to file names.")
    if missing := [name for name in names if not is_file(index.parent / name)]:
        raise InvalidRequestError(
            f"{where} names shards that are missing: {first_few(missing)}. {STILL_WRITTEN}"
        )
    return [index.parent / name for name in names]


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except RolloutError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path!r} cannot be read: {error}") from None


@contextlib.contextmanager
def _opened(saved: SavedFile) -> Iterator[BinaryIO]:
    def check_same(file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (saved.size, saved.modified_ns):
            raise ConflictError(
                f"{saved.path!r} has changed since it was found, or is another file on another "
                f"machine. {STILL_WRITTEN}"
            )

    with _reading(saved.path), open(saved.path, "rb") as file:
        check_same(file)
        try:
            yield file
        except ValueError:
            check_same(file)
            raise
        check_same(file)


def _header(file: BinaryIO, size: int) -> list[_Entry]:
    """The tensors in the order of their bytes, which must fill the rest of the file."""
    first = file.read(8)
    start = 8 + int.from_bytes(first, "little")
    if first == b"version ":
        raise ValueError("it is a pointer of Git LFS. Fetch the file with `git lfs pull`.")
    if not 8 < start <= min(size, _MAX_JSON_BYTES):
        raise ValueError(f"it does not begin with a whole header of safetensors. {STILL_WRITTEN}")
    header = json.loads(file.read(start - 8))
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object.")
    header.pop("__metadata__", None)
    entries = sorted((_entry(*item) for item in header.items()), key=lambda entry: entry[:2])
    ends = [0, *(entry.end for entry in entries)]
    if ends[:-1] != [entry.start for entry in entries]:
        raise ValueError("its tensors overlap, or leave gaps.")
    if start + ends[-1] != size:
        raise ValueError(
            f"it has {size:,} bytes, but its header makes {start + ends[-1]:,}. {STILL_WRITTEN}"
        )
    return [entry._replace(start=start + entry.start, end=start + entry.end) for entry in entries]


def _entry(name: str, fields: Any) -> _Entry:
    match fields:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [start, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, start, end)
        ):
            pass
        case _:
            raise ValueError(f"its header's entry for {quoted(name)} is malformed.")
    if kind not in _AS_SAVED | _CONVERTED:
        raise ValueError(f"{quoted(name)} is {quoted(kind)}. Save the model without quantisation.")
    dtype = _AS_SAVED.get(kind, DType.FLOAT32 if kind == "F64" else DType.INT64)
    spec, converted = TensorSpec(name, dtype, tuple(shape)), _CONVERTED.get(kind)
    if end - start != math.prod(shape) * (np.dtype(converted) if converted else dtype).itemsize:
        raise ValueError(f"the size of {quoted(name)} does not fit its shape and dtype.")
    return _Entry(start, end, spec, converted)


def _pieces(file: Any, entry: _Entry, buffer: memoryview) -> Iterator[memoryview]:
    file.seek(entry.start)
    for start in range(entry.start, entry.end, len(buffer)):
        data = buffer[: entry.end - start]
        if file.readinto(data) < len(data):
            raise ValueError("it ends early.")
        if entry.converted_from:
            with np.errstate(over="ignore"):  # Staging refuses what has overflowed.
                values = np.frombuffer(data, entry.converted_from).astype(entry.spec.dtype.value)
            data = values.view(np.uint8).data
        yield data
