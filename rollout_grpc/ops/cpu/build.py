"""Compiles the kernels for this processor, once, and keeps the result."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from rollout_grpc.ops.cpu import abi

_SOURCES = Path(__file__).parent
_FLAGS = ("-O3", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fPIC")
_ELEMENTS = {torch.float32: "-DFLOAT32", torch.bfloat16: "-DBFLOAT16", torch.float16: "-DFLOAT16"}


class KernelsUnavailableError(Exception):
    """Says why the kernels cannot be used here."""


@functools.cache
def load_kernels(dtype: torch.dtype, target: str = "native") -> ctypes.CDLL:
    """The kernels for `dtype`, built for the `-march` named by `target`."""
    if dtype not in _ELEMENTS:
        raise KernelsUnavailableError(f"there are none for {dtype}")
    # gcc comes first because it links the OpenMP runtime that torch has loaded already.
    compiler = shlex.split(os.environ.get("CC") or shutil.which("gcc") or "cc")
    command = [*compiler, *_FLAGS, f"-march={target}", _ELEMENTS[dtype]]
    try:
        # The predefined macros name the compiler and the instructions that "native" stands for.
        identity = hashlib.sha256(_run([*command, "-dM", "-E", "-x", "c", os.devnull]))
        identity.update(repr(command).encode())
        for source in sorted(_SOURCES.glob("*.[ch]")):
            identity.update(source.read_bytes())
        name = f"kernels-{identity.hexdigest()[:20]}"
        library = _cached(name) or _keep(name, _compile(command))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelsUnavailableError(f"they need a C compiler with OpenMP ({error})") from error
    return abi.declare(_load(library))


def has_kernels(dtype: torch.dtype) -> bool:
    try:
        load_kernels(dtype)
    except KernelsUnavailableError:
        return False
    return True


def _cache_path(name: str, library: bytes) -> Path:
    """The name holds a checksum, since loading a library that is cut short ends in SIGBUS."""
    return _cache_folder() / f"{name}-{hashlib.sha256(library).hexdigest()[:20]}.so"


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rollout_grpc")


def _cached(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        for path in _cache_folder().glob(f"{name}-*.so"):
            if path == _cache_path(name, library := path.read_bytes()):
                return library
    return None


def _compile(command: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        _run([*command, "-shared", str(_SOURCES / "kernels.c"), "-o", str(built), "-lm"])
        return built.read_bytes()


def _keep(name: str, library: bytes) -> bytes:
    """A cache folder that is full or read-only costs a compilation at every start."""
    with contextlib.suppress(OSError):
        _cache_folder().mkdir(parents=True, exist_ok=True)
        _cache_path(name, library).write_bytes(library)
    return library


def _load(library: bytes) -> ctypes.CDLL:
    """From a private copy, which no `noexec` mount forbids and no other process can cut short."""
    try:
        if sys.platform == "linux":
            # It stays open, because the loader takes two libraries with one path for the same.
            descriptor = os.memfd_create("rollout-kernels")
            os.write(descriptor, library)
            return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as file:
            file.write(library)
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise KernelsUnavailableError(f"they were built, but cannot be loaded ({error})") from error


def _run(command: list[str]) -> bytes:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines() or ["no message"]
        raise OSError(next((line for line in lines if "error" in line), lines[0]))
    return result.stdout
