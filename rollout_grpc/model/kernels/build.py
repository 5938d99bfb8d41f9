"""Compiles the kernels for this processor, once, and keeps the result."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from rollout_grpc.model.kernels import abi

_SOURCES = Path(__file__).parent
_FLAGS = ("-O3", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fPIC")
_ELEMENTS = {torch.float32: "-DFLOAT32", torch.bfloat16: "-DBFLOAT16"}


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
        return abi.declare(_open(command, f"kernels-{identity.hexdigest()[:20]}.so"))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelsUnavailableError(f"they need a C compiler with OpenMP ({error})") from error


def _open(command: list[str], name: str) -> ctypes.CDLL:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(home, "rollout_grpc")
    try:
        return ctypes.CDLL(str(cache / name))
    except OSError:
        pass
    try:
        cache.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=cache)
        keep = True
    except OSError:  # A read-only home costs a compilation at every start.
        folder = tempfile.TemporaryDirectory()
        keep = False
    with folder:
        built = Path(folder.name, name)
        _run([*command, "-shared", str(_SOURCES / "kernels.c"), "-o", str(built), "-lm"])
        return ctypes.CDLL(str(built.replace(cache / name) if keep else built))


def _run(command: list[str]) -> bytes:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines() or ["no message"]
        raise OSError(next((line for line in lines if "error" in line), lines[0]))
    return result.stdout
