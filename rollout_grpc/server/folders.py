"""Loads a checkpoint or a PEFT adapter from the server's own disk, from under one root."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rollout_grpc.backend import Weights
from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import (
    ConflictError,
    InvalidRequestError,
    PermissionDeniedError,
    PreconditionError,
    StartupError,
)
from rollout_grpc.core.peft_folders import CONFIG_FILE, TENSOR_FILE, read_scales
from rollout_grpc.core.tensor_files import checkpoint_files, read_batches, saved_file
from rollout_grpc.core.weights import AdapterSpec, InFlight, Manifest, SavedFile, WeightUpdate
from rollout_grpc.server.own_thread import on_own_thread

# A writer that is between two files shows only by what it does next.
QUIET_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Roots:
    """The folders from under which callers may have things loaded."""

    weights: Path | None = None
    adapters: Path | None = None
    """For the HTTP API. `adapters_flag` is the flag that gave it."""
    adapters_flag: str = "--adapter-root"

    @classmethod
    def from_flags(cls, weights_root: str | None, adapter_root: str | None) -> Self:
        weights = _root("--weights-root", weights_root)
        if weights and adapter_root is None:
            return cls(weights, weights, "--weights-root")
        return cls(weights, _root("--adapter-root", adapter_root))


def _root(flag: str, given: str | None) -> Path | None:
    if given is None:
        return None
    root = Path(given).expanduser().resolve()
    if not (given and root.is_dir()):
        raise StartupError(f"{flag} is {given!r}, which is not a folder.")
    return root


async def load_folder(
    weights: Weights,
    root: Path | None,
    path: str,
    *,
    adapter: str = "",
    policy_version: int | None = None,
    partial: bool = False,
    in_flight: InFlight = InFlight.KEEP,
    flag: str = "--weights-root",
    field: str = "path",
) -> WeightUpdate:
    """`flag` and `field` are the names by which errors call `root` and `path`."""
    if root is None:
        raise PreconditionError(
            f"This server loads nothing by path. Start it with {flag} FOLDER, or send the weights "
            "with push_weights."
        )
    manifest = Manifest(policy_version=policy_version, partial=partial, in_flight=in_flight)
    folder = await on_own_thread(_Folder, root, path, flag, field)
    await asyncio.sleep(folder.seconds_until_quiet())
    await on_own_thread(folder.check_unchanged)
    if adapter:
        # Its bytes pass through here, since a router keeps them for replicas that restart.
        scales, file = await on_own_thread(folder.adapter)
        manifest, own_files = replace(manifest, adapter=AdapterSpec.of(adapter, scales)), [file]
    else:
        files = await on_own_thread(folder.checkpoint)
        manifest, own_files = replace(manifest, checkpoint=True, files=files), []
    async with weights.begin(manifest) as update:
        batches = read_batches(own_files)
        while batch := await on_own_thread(next, batches, None):
            await update.write(batch)
        await update.prepare()
        await on_own_thread(folder.check_unchanged)
        return await update.commit()


class _Folder:
    """A folder as it was when it was found. Making one and calling its methods blocks."""

    def __init__(self, root: Path, given: str, flag: str, field: str) -> None:
        self._root, self._flag, self._field = root, flag, field
        self._name = f"{field} {quoted(given)}"
        if not given or "\0" in given:
            raise InvalidRequestError(f"{self._name} is not a path.", field)
        self._path = self._confined(root / given)
        self._entries = self._list()

    def seconds_until_quiet(self) -> float:
        newest = max((modified for _, modified in self._entries.values()), default=0) / 1e9
        return min(max(newest + QUIET_SECONDS - time.time(), 0), QUIET_SECONDS)

    def check_unchanged(self) -> None:
        if changed := self._entries.items() ^ self._list().items():
            raise ConflictError(
                f"{self._name} is still being written: {quoted(min(changed)[0])} has changed. "
                "Nothing was loaded. Try again when the writer has ended."
            )

    def checkpoint(self) -> tuple[SavedFile, ...]:
        paths = checkpoint_files(self._path, lambda path: os.path.isfile(self._confined(path)))
        return tuple(saved_file(self._confined(path)) for path in paths)

    def adapter(self) -> tuple[dict[str, float], SavedFile]:
        paths = {name: self._confined(self._path / name) for name in (CONFIG_FILE, TENSOR_FILE)}
        for name, path in paths.items():
            if not path.is_file():
                raise InvalidRequestError(f"{self._name} has no {name}.", self._field)
        return read_scales(self._path), saved_file(paths[TENSOR_FILE])

    def _confined(self, path: Path) -> Path:
        """The answer is the same whether or not a path outside exists."""
        try:
            real = Path(os.path.realpath(path))
        except (ValueError, OSError):
            raise InvalidRequestError(f"{self._name} is not a path.", self._field) from None
        if not real.is_relative_to(self._root):
            raise PermissionDeniedError(
                f"{self._name} leads out of {self._flag}. Put its files under that folder."
            )
        return real

    def _list(self) -> dict[str, tuple[int, int]]:
        """Sizes and times, of the files that hold weights or are about to, or describe them."""
        try:
            names = os.listdir(self._path)
        except OSError as error:
            raise InvalidRequestError(
                f"{self._name} is no folder that can be read: {error.strerror}.", self._field
            ) from None
        entries = {}
        for name in names:
            # A trainer may go on writing its logs and its optimizer's state there.
            if "safetensors" in name or name.startswith(".tmp") or name == CONFIG_FILE:
                with contextlib.suppress(OSError):  # A temporary file may just have been renamed.
                    status = (self._path / name).stat()
                    entries[name] = status.st_size, status.st_mtime_ns
        return entries
