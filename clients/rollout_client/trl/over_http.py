"""What TRL's own HTTP requests need in order to reach a rollout server safely."""

import os
from typing import Any

import aiohttp
import requests
from yarl import URL

from rollout_client.training.server import Target
from rollout_grpc.core.errors import PreconditionError, UnavailableError


def authorize(session: aiohttp.ClientSession, target: Target) -> None:
    """Users' loops share the session, so the token goes to this server alone."""
    origin, headers = URL(target.url).origin(), _headers(target)

    async def sign(_session: object, _context: object, request: Any) -> None:
        if request.url.origin() == origin:
            request.headers.update(headers)

    trace = aiohttp.TraceConfig()
    trace.on_request_start.append(sign)
    trace.freeze()
    session.trace_configs.append(trace)


def for_policy(payload: dict[str, Any], target: Target, version: int) -> dict[str, Any]:
    """TRL pauses vLLM around an update. Here a request names the version that it waits for."""
    if "model" not in payload:
        return payload
    model = target.adapter or target.model or payload["model"]
    return payload | {"model": model, "min_policy_version": version}


def request(target: Target, path: str, payload: dict[str, Any] | None = None) -> Any:
    with requests.Session() as session:
        session.trust_env = False  # As in TRL's worker, no proxy comes between.
        try:
            reply = session.request(
                "GET" if payload is None else "POST",
                target.url + path,
                json=payload,
                headers=_headers(target),
                timeout=target.timeout,
            )
        except requests.RequestException as error:
            raise UnavailableError(f"{target.url} cannot be reached: {error}") from None
    if not reply.ok:
        kind = UnavailableError if reply.status_code >= 500 else PreconditionError
        raise kind(f"{target.url}{path} answered {reply.status_code}: {reply.text:.500}")
    return reply.json()


def check_same_server(target: Target, instance_id: str) -> None:
    advice = "Start it with --http-port, and give that port's URL as vllm_server_base_url."
    try:
        found = request(target, "/server_info").get("instance_id")
    except (UnavailableError, PreconditionError) as error:
        raise PreconditionError(
            f"The server at {target.address} must answer HTTP too. {advice} {error}"
        ) from None
    if found != instance_id:
        raise PreconditionError(
            f"The weights go to the server at {target.address}, but {target.url} is another "
            f"server. {advice}"
        )


def _headers(target: Target) -> dict[str, str]:
    token = target.token or os.environ.get("ROLLOUT_TOKEN") or os.environ.get("ROLLOUT_WRITE_TOKEN")
    return {"Authorization": f"Bearer {token.strip()}"} if token else {}
