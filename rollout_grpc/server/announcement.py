"""What a server prints once it is ready."""

import json
import shlex
from dataclasses import replace
from urllib.parse import quote

from rollout_grpc.core.credentials import CA_VARIABLE, CERTIFICATE_VARIABLE, KEY_VARIABLE
from rollout_grpc.server.access import Access
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc.dispatch import SERVICE
from rollout_grpc.server.tls import Tls


def announcement(endpoint: Endpoint, access: Access, tls: Tls | None) -> str:
    lines = [
        f"Listening on {'grpcs://' if tls else ''}{endpoint}",
        f"Try: {grpcurl_line(endpoint, access, tls)}",
    ]
    if warning := _warning(endpoint, access, tls):
        lines.insert(0, f"Warning: {warning}")
    return "\n".join(lines)


def grpcurl_line(endpoint: Endpoint, access: Access, tls: Tls | None) -> str:
    """It names the variables that hold a caller's secrets, and never their values."""
    if endpoint.socket_path:
        target = f"unix://{quote(endpoint.socket_path)}"
    else:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(endpoint.host, endpoint.host)
        target = str(replace(endpoint, host=host))
    words = ["grpcurl", f'-cacert "${CA_VARIABLE}"' if tls else "-plaintext"]
    if tls and tls.client_ca:
        words.append(f'-cert "${CERTIFICATE_VARIABLE}" -key "${KEY_VARIABLE}"')
    if access.guarded:
        # Expanded by the shell, the token would show in the list of processes.
        words.append(f"-expand-headers -H 'authorization: Bearer ${{{access.variables[0]}}}'")
    request = json.dumps({"prompt": "Once upon", "sampling": {"max_tokens": 16}})
    return " ".join([*words, shlex.join(["-d", request, target, f"{SERVICE.full_name}/Generate"])])


def _warning(endpoint: Endpoint, access: Access, tls: Tls | None) -> str | None:
    if endpoint.is_local or (tls and (tls.client_ca or access.guarded)):
        return None
    if access.guarded:
        return "without --tls-cert, the tokens and the weights cross the network unencrypted."
    return "whoever can reach this address can use the model and replace its weights."
