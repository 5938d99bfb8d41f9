"""Who may do what, over gRPC and over HTTP."""

import hashlib
import hmac
import os
from typing import Self

from rollout_grpc.core.credentials import READ_TOKEN_VARIABLE, WRITE_TOKEN_VARIABLE, token_fault
from rollout_grpc.core.errors import PermissionDeniedError, StartupError, UnauthenticatedError


class Access:
    """With no token, everything is open. With one, that token guards everything.

    It keeps only digests. Those cannot leak a token, and compare in a time that hides its length.
    """

    def __init__(self, read_token: str | None = None, write_token: str | None = None) -> None:
        tokens = {READ_TOKEN_VARIABLE: read_token, WRITE_TOKEN_VARIABLE: write_token}
        digests = {name: _checked(name, t) for name, t in tokens.items() if t is not None}
        self.variables = tuple(digests)
        """The names of the tokens that are set, the weaker first."""
        self._digests = tuple(digests.values())

    @classmethod
    def from_environment(cls) -> Self:
        return cls(os.environ.get(READ_TOKEN_VARIABLE), os.environ.get(WRITE_TOKEN_VARIABLE))

    @property
    def guarded(self) -> bool:
        return bool(self._digests)

    def check(self, authorization: str | None, *, write: bool) -> None:
        """`authorization` is the header's value, and `write` whether the call changes anything."""
        if not self.guarded:
            return
        variable = self.variables[-1 if write else 0]
        scheme, _, token = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise UnauthenticatedError(
                f"The server wants a token. Set {variable} as the server has it, "
                "or send the header 'authorization: Bearer TOKEN'."
            )
        given = _digest(token)
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        if not any(matches):
            raise UnauthenticatedError(f"The token is wrong. Set {variable} as the server has it.")
        if write and not matches[-1]:
            raise PermissionDeniedError(
                f"This token may only sample and score. The call needs the server's {variable}."
            )


def _checked(variable: str, token: str) -> bytes:
    # An empty one is most often a script's slip, and ignoring it would leave the server open.
    if not token.strip():
        raise StartupError(f"{variable} is set, but empty. Give it a value, or unset it.")
    if fault := token_fault(token.strip()):
        raise StartupError(f"{variable} {fault}.")
    return _digest(token)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.strip().encode(errors="surrogatepass")).digest()
