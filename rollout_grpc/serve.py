"""Serves a language model for reinforcement learning, over gRPC."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.weights import DType
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.server import process
from rollout_grpc.server.access import Access
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.tls import Tls

if TYPE_CHECKING:  # It imports torch, which waits until the server listens.
    from rollout_grpc.engine.backend import Backend

_DTYPES = {
    "auto": None,
    **dict.fromkeys(("float32", "fp32", "f32", "float"), DType.FLOAT32),
    **dict.fromkeys(("bfloat16", "bf16"), DType.BFLOAT16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), DType.FLOAT16),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def _dtype(text: str) -> DType | None:
    name = text.strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, float32, bfloat16 or float16")
    return _DTYPES[name]


def _device(text: str) -> str | None:
    name = text.strip().lower()
    return None if name == "auto" else name


def _whole_number(text: str, low: int = 1, high: int = 2**31 - 1) -> int:
    try:
        if low <= int(text) <= high:
            return int(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high:,}")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 1,000,000")


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    # Abbreviations would stop working whenever a flag is added.
    parser = _Parser(prog="python -m rollout_grpc.serve", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    count = partial(add, type=_whole_number, metavar="N")
    add("--model", metavar="ID_OR_FOLDER", help="a Hub id or a folder (default: %(default)s)")
    add(
        "--host",
        default="127.0.0.1",
        help="a name, an IP address or unix:/path (default: %(default)s)",
    )
    add(
        "--port",
        type=partial(_whole_number, low=0, high=65535),
        default=50051,
        help="0 takes a free port (default: %(default)s)",
    )
    add("--dtype", type=_dtype, help="float32, bfloat16, float16, or auto: what is fast here")
    add("--device", type=_device, help="cpu, cuda, cuda:N, mps, or auto: the best there is")
    count("--threads", help="CPU threads for the model (default: from the machine)")
    count("--max-model-len", help="the limit on prompt plus completion (default: the model's)")
    count("--kv-cache-tokens", help="the size of the cache (default: from free memory)")
    count("--max-sequences", help="the most sequences that run at once (default: %(default)s)")
    count("--max-step-tokens", help="the most tokens in a forward pass (default: %(default)s)")
    count(
        "--max-queued-sequences",
        help="refuse requests while so many run or wait (default: %(default)s)",
    )
    add("--runner", choices=("flat", "native"), help="(default: flat where that is exact)")
    add("--trust-remote-code", action="store_true", help="run the Python files of a checkpoint")
    add(
        "--in-place-updates",
        action="store_true",
        help="write updates straight into the model, for one that is too large to stage",
    )
    add("--portable", action="store_true", help="use torch's public operators alone")
    add(
        "--deterministic",
        action="store_true",
        help="refuse any route whose result depends on the rest of the batch",
    )
    add("--tls-cert", metavar="FILE", help="speak TLS, with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="the certificate's PEM key")
    add("--tls-client-ca", metavar="FILE", help="admit only callers that this authority signed")
    add(
        "--allow-unauthenticated",
        action="store_true",
        help="listen beyond loopback although no token is set",
    )
    add(
        "--grace-seconds",
        type=_seconds,
        default=25.0,
        metavar="S",
        help="how long open calls may go on after SIGTERM (default: %(default)g)",
    )
    add("--exit-with-stdin", action="store_true", help="exit when standard input closes")
    parser.set_defaults(**{field.name: field.default for field in fields(EngineOptions)})
    return parser.parse_args([_with_dashes(argument) for argument in arguments])


def _with_dashes(argument: str) -> str:
    """Training scripts spell their flags `--max_model_len`, and so do their users."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    return EngineOptions(**{f.name: getattr(arguments, f.name) for f in fields(EngineOptions)})


def process_options(arguments: argparse.Namespace) -> process.ProcessOptions:
    return process.ProcessOptions(
        endpoint=Endpoint.parse(arguments.host, arguments.port),
        access=Access.from_environment(),
        tls=Tls.from_flags(arguments.tls_cert, arguments.tls_key, arguments.tls_client_ca),
        allow_unauthenticated=arguments.allow_unauthenticated,
        grace_seconds=arguments.grace_seconds,
        exit_with_stdin=arguments.exit_with_stdin,
    )


def _load(options: EngineOptions) -> Backend:
    process.say("Importing torch and transformers")
    # That takes seconds, so --help, a wrong flag and a taken port all come first.
    gc.disable()  # Collecting while they are imported adds a third to that time.
    from rollout_grpc.engine.local import LocalBackend

    gc.freeze()
    gc.enable()
    backend = LocalBackend.start(options, process.say)
    process.say(backend.description)
    return backend


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    if sys.platform == "win32":
        return None
    import uvloop

    return uvloop.new_event_loop


def _show_our_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    log = logging.getLogger("rollout_grpc")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    _show_our_log()
    try:
        options, load = process_options(arguments), partial(_load, engine_options(arguments))
        with asyncio.Runner(loop_factory=_loop_factory()) as runner:
            runner.run(process.run(options, load))
    except RolloutError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
