"""The routes of the HTTP door, and the token that each of them needs."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from rollout_grpc.core.catalog import quoted
from rollout_grpc.server.http import chat, completions, describing, json_bodies, steering
from rollout_grpc.server.http.bodies import unsupported
from rollout_grpc.server.http.failures import Refusal
from rollout_grpc.server.http.gate import HEALTH_PATH, Gate
from rollout_grpc.server.http.served import Provider
from rollout_grpc.server.metrics import Metrics

_Routes = dict[str, Callable[..., Any]]

_READING: _Routes = {
    f"GET {HEALTH_PATH}": describing.health,
    "GET /metrics": describing.prometheus,
    "GET /openapi.json": describing.openapi,
    "GET /version": describing.version,
    "GET /server_info": describing.server_info,
    "GET /v1/models": describing.models,
    "GET /v1/models/{name:path}": describing.model,
    "POST /v1/completions": completions.complete,
    "POST /v1/chat/completions": chat.chat,
    "POST /inference/v1/generate": completions.generate_from_tokens,
}
_WRITING: _Routes = {
    "POST /pause": steering.pause,
    "POST /resume": steering.resume,
    "POST /abort_requests": steering.abort_requests,
    "POST /sleep": steering.sleep,
    "POST /wake_up": steering.wake_up,
    "POST /reset_prefix_cache": steering.reset_prefix_cache,
    "POST /v1/load_lora_adapter": steering.load_lora_adapter,
    "POST /v1/unload_lora_adapter": steering.unload_lora_adapter,
    "GET /get_world_size": steering.nccl,
    "POST /init_weight_transfer_engine": steering.nccl,
    "POST /start_weight_update": steering.nccl,
    "POST /update_weights": steering.nccl,
    "POST /finish_weight_update": steering.nccl,
}


def make_app(gate: Gate, metrics: Metrics, adapter_root: Path | None) -> FastAPI:
    """It raises its errors. `Exchanges` admits its requests, and turns errors into replies."""
    app = FastAPI(
        title="rollout-grpc",
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={
            RequestValidationError: _refuse_body,
            HTTPException: _refuse_route,
            Exception: _let_out,
        },
    )
    app.state.provider = Provider(gate, metrics, adapter_root)
    app.router.route_class = _Route
    for route, endpoint in (_READING | _WRITING).items():
        method, path = route.split()
        app.add_api_route(path, endpoint, methods=[method], response_model=None)
    return app


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        writes = any(f"{method} {self.path}" not in _READING for method in self.methods or ())

        async def checked(request: Request) -> Response:
            if writes:
                request.app.state.provider.gate.admit_writer(request.headers)
            request = await _Parsed.of(request)
            if writes and self.endpoint is not steering.nccl:
                self._refuse_stray_options(request, await request.json())
            return await handle(request)

        return checked

    def _refuse_stray_options(self, request: Request, body: Any) -> None:
        """FastAPI would pass over them, and a pause that is told to keep samples would end them."""
        known = [parameter.alias for parameter in self.dependant.query_params]
        way_out = f"This route takes {', '.join(known)} in its query." if known else "Leave it out."
        stray = [name for name in request.query_params if name not in known]
        if body and not self.body_field:
            stray += body if isinstance(body, dict) else ["body"]
        if stray:
            raise unsupported(stray[0], way_out)


class _Parsed(Request):
    """Gives FastAPI the body as we have parsed it."""

    @classmethod
    async def of(cls, request: Request) -> Request:
        parsed = cls(request.scope, request.receive)
        if body := await parsed.body():
            parsed._value = await json_bodies.parse(body)
        return parsed

    _value: Any = None

    async def json(self) -> Any:
        return self._value


async def _refuse_body(request: Request, error: Any) -> NoReturn:
    first = error.errors()[0]
    steps = [step for step in first["loc"][1:] if not str(step).startswith("<")]
    field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).removeprefix(".")
    message = first["msg"]
    if isinstance(given := first.get("input"), str | int | float) and first["type"] != "missing":
        message += f", not {quoted(given) if isinstance(given, str) else given}"
    raise Refusal(f"{field or 'The body'}: {message}.", field=field)


async def _refuse_route(request: Request, error: Any) -> NoReturn:
    raise Refusal(
        f"{error.detail}: {request.method} {quoted(request.scope['path'])}. "
        "GET /openapi.json lists the routes.",
        status=error.status_code,
        code="not_found" if error.status_code in (404, 405) else "invalid_argument",
    )


async def _let_out(request: Request, error: Exception) -> NoReturn:
    """Otherwise Starlette would answer with a 500 first."""
    raise error
