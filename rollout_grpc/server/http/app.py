"""The routes of the HTTP API, and the token that each of them needs."""

import re
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from rollout_grpc.core.catalog import quoted
from rollout_grpc.server.folders import Roots
from rollout_grpc.server.http import folders, json_parser
from rollout_grpc.server.http.admission import EPISODES_PATH, HEALTH_PATH, Admission
from rollout_grpc.server.http.anthropic import routes as anthropic
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.openai import chat, completions, models
from rollout_grpc.server.http.responses import routes as responses
from rollout_grpc.server.http.schemas import unsupported
from rollout_grpc.server.http.state import StateProvider
from rollout_grpc.server.http.vllm import admin, generate, info, tokens
from rollout_grpc.server.metrics import Metrics

_Routes = dict[str, Callable[..., Any]]

_FOR_AGENTS: _Routes = {
    "GET /v1/models": models.models,
    "GET /v1/models/{name:path}": models.model,
    "POST /v1/chat/completions": chat.chat,
    "POST /v1/responses": responses.respond,
    "POST /v1/responses/input_tokens": responses.input_tokens,
    "POST /v1/messages": anthropic.messages,
    "POST /v1/messages/count_tokens": anthropic.count_tokens,
}
_READING: _Routes = _FOR_AGENTS | {
    f"GET {HEALTH_PATH}": info.health,
    "GET /metrics": info.prometheus,
    "GET /openapi.json": info.openapi,
    "GET /version": info.version,
    "GET /server_info": info.server_info,
    "GET /is_sleeping": info.is_sleeping,
    "GET /is_paused": info.is_paused,
    "GET /tokenizer_info": tokens.tokenizer_info,
    "POST /tokenize": tokens.tokenize,
    "POST /detokenize": tokens.detokenize,
    "POST /v1/completions": completions.complete,
    "POST /inference/v1/generate": generate.generate_from_tokens,
}
_WRITING: _Routes = {
    "POST /pause": admin.pause,
    "POST /resume": admin.resume,
    "POST /abort_requests": admin.abort_requests,
    "POST /sleep": admin.sleep,
    "POST /wake_up": admin.wake_up,
    "POST /reset_prefix_cache": admin.reset_prefix_cache,
    "POST /v1/load_lora_adapter": folders.load_lora_adapter,
    "POST /load_lora_adapter": folders.load_lora_adapter,
    "POST /v1/unload_lora_adapter": admin.unload_lora_adapter,
    "GET /get_world_size": admin.nccl,
    "POST /init_weight_transfer_engine": admin.nccl,
    "POST /start_weight_update": admin.nccl,
    "POST /update_weights": folders.update_weights,
    "POST /finish_weight_update": admin.nccl,
    "POST /update_weights_from_disk": folders.update_weights_from_disk,
    "POST /pause_generation": folders.pause_generation,
    "POST /continue_generation": admin.resume,
    "GET /flush_cache": admin.reset_prefix_cache,
    "POST /flush_cache": admin.reset_prefix_cache,
}


def make_app(
    admission: Admission, metrics: Metrics, roots: Roots, aliases: Sequence[str] = ()
) -> FastAPI:
    """It raises its errors. `RequestMiddleware` admits requests, and turns errors into replies."""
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
    app.state.provider = StateProvider(admission, metrics, roots, aliases)
    app.router.route_class = _Route
    for route, endpoint in (_READING | _WRITING).items():
        method, path = route.split()
        app.add_api_route(path, endpoint, methods=[method], response_model=None)
    # A base URL ends with /v1, to which Anthropic's clients add another.
    for base in (EPISODES_PATH + "{id}", EPISODES_PATH + "{id}/v1"):
        for route, endpoint in _FOR_AGENTS.items():
            method, path = route.split()
            app.add_api_route(
                base + path,
                endpoint,
                methods=[method],
                response_model=None,
                include_in_schema=False,
            )
    return app


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        writes = self.endpoint not in _READING.values()

        async def checked(request: Request) -> Response:
            if writes:
                request.app.state.provider.admission.admit_writer(request.headers)
            request = await _Parsed.of(request)
            if writes and self.endpoint is not admin.nccl:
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
            parsed._value = await json_parser.parse(body)
        return parsed

    _value: Any = None

    async def json(self) -> Any:
        return self._value


async def _refuse_body(request: Request, error: Any) -> NoReturn:
    first = error.errors()[0]
    steps = [step for step in first["loc"][1:] if not str(step).startswith("<")]
    field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).removeprefix(".")
    message = first["msg"]
    if first["type"] == "union_tag_invalid":
        kind, known = (re.sub("[<>]", "", first["ctx"][key]) for key in ("tag", "expected_tags"))
        field, message = f"{field}.type", f"{quoted(kind)} is not supported. Use one of {known}"
    elif first["type"] == "union_tag_not_found":
        message = "Input should be an object"
    if isinstance(given := first.get("input"), str | int | float) and first["type"] != "missing":
        message += f", not {quoted(given) if isinstance(given, str) else given}"
    raise RequestError(f"{field or 'The body'}: {message}.", field=field)


async def _refuse_route(request: Request, error: Any) -> NoReturn:
    way_out = "GET /openapi.json lists the routes."
    if request.scope["episode"]:
        way_out = f"An episode has only {', '.join(_FOR_AGENTS).replace(':path', '')}."
    raise RequestError(
        f"{error.detail}: {request.method} {quoted(request.scope['path'])}. {way_out}",
        status=error.status_code,
        code="not_found" if error.status_code in (404, 405) else "invalid_argument",
    )


async def _let_out(request: Request, error: Exception) -> NoReturn:
    """Otherwise Starlette would answer with a 500 first."""
    raise error
