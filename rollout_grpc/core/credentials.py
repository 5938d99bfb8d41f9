"""Where the server and the client find their tokens, and what a token may hold."""

READ_TOKEN_VARIABLE = "ROLLOUT_TOKEN"
WRITE_TOKEN_VARIABLE = "ROLLOUT_WRITE_TOKEN"
CA_VARIABLE = "ROLLOUT_TLS_CA"
CERTIFICATE_VARIABLE = "ROLLOUT_TLS_CERT"
KEY_VARIABLE = "ROLLOUT_TLS_KEY"

# gRPC starts to drop calls whose headers pass 8 KB in all.
_MAX_TOKEN_CHARACTERS = 4096


def token_fault(token: str) -> str | None:
    """Why a header cannot carry it. The words never quote the token."""
    if not (token.isascii() and token.isprintable()):
        return "may hold only printable ASCII characters"
    if len(token) > _MAX_TOKEN_CHARACTERS:
        return f"has {len(token):,} characters, but the limit is {_MAX_TOKEN_CHARACTERS:,}"
    return None
