"""Writes the served weights to a folder, all or nothing."""

import itertools
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

import grpc

from rollout_client.connection import Connection
from rollout_client.prompts import as_text
from rollout_client.retries import Attempts
from rollout_client.weights.cancellation import Cancellation
from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import InvalidRequestError, PreconditionError, ServerError
from rollout_grpc.v1 import rollout_pb2 as pb


def save_weights(
    connection: Connection,
    folder: str | os.PathLike[str],
    adapter: str | None,
    timeout: float | None,
    cancellation: Cancellation,
) -> int:
    """The files go into a hidden folder beside `folder`, which is renamed when they are whole."""
    request = pb.ExportWeightsRequest(adapter=as_text("adapter", adapter or ""))
    attempts = Attempts(connection, timeout, "sending its weights")
    target = Path(folder).expanduser().resolve()
    partial = target.parent / f".partial-{secrets.token_hex(8)}"
    try:
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise InvalidRequestError(
                f"{str(target)!r} exists, and is not an empty folder. Name a new one."
            )
        while True:
            partial.mkdir(parents=True)
            call = connection.stub.ExportWeights(request, attempts.remaining(), connection.metadata)
            cancellation.watch(call)
            try:
                version = _write(call, partial)
                partial.rename(target)
                return version
            except grpc.RpcError as error:
                pause = attempts.pause_after(error)
            finally:
                call.cancel()
                shutil.rmtree(partial, ignore_errors=True)
            cancellation.check(wait=pause)
    except OSError as error:
        if error.errno is None:  # Our own errors for a lost or a late server are OSErrors too.
            raise
        raise PreconditionError(
            f"The weights cannot be saved as {str(target)!r}: {error}"
        ) from None


def _write(pieces: Iterable[pb.ExportWeightsResponse], folder: Path) -> int:
    version = 0
    for name, of_file in itertools.groupby(pieces, lambda piece: piece.file):
        path = (folder / name).resolve()
        if folder not in path.parents:
            raise ServerError(f"The server sent the file {quoted(name)}, outside the folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            for piece in of_file:
                file.write(piece.data)
                version = piece.policy_version
            # Or a power cut could leave the renamed folder with empty files.
            file.flush()
            os.fsync(file.fileno())
    return version
