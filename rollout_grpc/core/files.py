"""A checkpoint on its way out of the server."""

from typing import NamedTuple


class FilePiece(NamedTuple):
    """The next bytes of a file. A file's pieces follow each other."""

    file: str
    data: bytes
    policy_version: int
