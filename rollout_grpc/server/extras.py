"""What a server process runs beside gRPC: the HTTP API, the metrics port and the status line."""

from __future__ import annotations

import argparse
import asyncio
import importlib.util
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Protocol, Self, cast

from rollout_grpc.backend import Backend
from rollout_grpc.core.errors import PreconditionError, StartupError
from rollout_grpc.server.access import Access
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.folders import Roots
from rollout_grpc.server.http.admission import Admission
from rollout_grpc.server.http.listener import Listener
from rollout_grpc.server.http.metrics_port import MetricsPort
from rollout_grpc.server.metrics import Metrics
from rollout_grpc.server.prompt_log import PromptLog
from rollout_grpc.server.status_line import StatusLine
from rollout_grpc.server.tls import Tls


def _port(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 65,535")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0.01 <= float(text) <= 86_400:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.01 to 86,400")


@dataclass(frozen=True, slots=True, kw_only=True)
class ExtraOptions:
    http_port: int | None = None
    metrics_port: int | None = None
    weights_root: str | None = None
    adapter_root: str | None = None
    http_allowed_host: list[str] | None = None
    served_model_name: list[str] | None = None
    status_seconds: float = 5.0
    log_prompts: bool = False

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--http-port", type=_port, metavar="PORT", help="also serve OpenAI's and vLLM's routes")
        add("--metrics-port", type=_port, metavar="PORT", help="serve Prometheus metrics alone")
        add("--weights-root", metavar="FOLDER", help="let callers load weights from under it")
        add("--adapter-root", metavar="FOLDER", help="let HTTP load adapters from under it")
        add(
            "--http-allowed-host",
            action="append",
            metavar="NAME",
            help="another name by which HTTP clients reach a server that has no token",
        )
        add(
            "--served-model-name",
            action="extend",
            nargs="+",
            metavar="NAME",
            help="the model's names in the HTTP API (default: --model)",
        )
        add(
            "--status-seconds",
            type=_seconds,
            default=ExtraOptions().status_seconds,
            metavar="S",
            help="the time between status lines (default: %(default)s)",
        )
        add("--log-prompts", action="store_true", help="log the prompt of every request")

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        return cls(**{field.name: getattr(arguments, field.name) for field in fields(cls)})


class _Server(Protocol):
    async def start(self, listener: Listener) -> None: ...

    async def stop(self) -> None: ...


class Extras:
    """Listens from `start` on, and answers 503 until `serve` gives it a backend."""

    def __init__(
        self,
        options: ExtraOptions,
        access: Access,
        tls: Tls | None,
        *,
        grpc_errors: Counter[str],
        say: Callable[[str], None],
    ) -> None:
        self._options, self._tls, self._say = options, tls, say
        self._admission = Admission(access, options.http_allowed_host or ())
        self._status = StatusLine(options.status_seconds)
        errors = {"grpc": grpc_errors, "http": self._admission.errors}
        self._metrics = Metrics(errors, lambda: self._status.tokens_per_second)
        self._servers: list[_Server] = []
        self.roots = Roots()
        self.http_url: str | None = None
        self._metrics_url: str | None = None
        self.episodes = self._admission.episodes
        self._opening = asyncio.Lock()

    async def start(self, endpoint: Endpoint) -> None:
        """Takes its ports on the host of gRPC's `endpoint`."""
        options, host = self._options, "127.0.0.1" if endpoint.socket_path else endpoint.host
        self._host = host
        self._admission.allow_host(host)
        if options.adapter_root is not None and options.http_port is None:
            raise StartupError("--adapter-root is for the HTTP API. Give --http-port too.")
        self.roots = Roots.from_flags(options.weights_root, options.adapter_root)
        if options.http_port is not None:
            server = self._http_server("--http-port")
            listener = Listener.open(Endpoint(host, options.http_port), self._tls, "--http-port")
            self.http_url = await self._open(server, listener)
        if options.metrics_port is not None:
            where = Endpoint(host, options.metrics_port)
            listener = Listener.open(where, self._tls, "--metrics-port")
            self._metrics_url = await self._open(
                MetricsPort(self._admission, self._metrics), listener
            )

    def serve(self, backend: Backend) -> Backend:
        """Returns the backend that gRPC is to serve too."""
        if self._options.log_prompts:
            backend = cast("Backend", PromptLog(backend))
        self._admission.open(backend)
        self._status.start(backend)
        if self.http_url:
            self._say(f"HTTP on {self.http_url}")
        if self._metrics_url:
            self._say(f"Metrics on {self._metrics_url}/metrics")
        return backend

    async def url_for_episodes(self) -> str:
        """Without --http-port, the first episode opens a free port, which serves episodes alone."""
        async with self._opening:
            if self.http_url is None:
                try:
                    server = await asyncio.to_thread(self._http_server, "An episode")
                    listener = Listener.open(Endpoint(self._host, 0), self._tls, "--http-port")
                except StartupError as error:
                    raise PreconditionError(str(error)) from None
                self._admission.only_episodes = True
                self.http_url = await self._open(server, listener)
                self._say(f"Episodes on {self.http_url}")
        return self.http_url

    async def stop(self, grace: float | None = None) -> None:
        """Refuses new requests, and fails those that are still open after `grace` seconds."""
        await self._admission.drain(grace or 0)
        await asyncio.gather(self._status.stop(), *(server.stop() for server in self._servers))

    async def _open(self, server: _Server, listener: Listener) -> str:
        await server.start(listener)
        self._servers.append(server)
        return listener.url

    def _http_server(self, purpose: str) -> _Server:
        if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
            raise StartupError(
                f"{purpose} needs FastAPI and uvicorn: pip install 'rollout-grpc[http]'."
            )
        from rollout_grpc.server.http.app import make_app
        from rollout_grpc.server.http.server import HttpServer

        aliases = self._options.served_model_name or ()
        app = make_app(self._admission, self._metrics, self.roots, aliases)
        return HttpServer(app, self._admission)
