"""Serves a language model for reinforcement learning, over gRPC."""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path

from rollout_grpc.backend import Backend
from rollout_grpc.cluster.options import ScaleOptions
from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.flags import Parser, number, whole_number
from rollout_grpc.core.machine import raise_open_file_limit
from rollout_grpc.core.weights import DType
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.server import process
from rollout_grpc.server.access import Access
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.extras import ExtraOptions
from rollout_grpc.server.tls import Tls
from rollout_grpc.server.vllm_flags import add_vllm_flags, check_vllm_flags

_AddFlag = Callable[..., object]
_DTYPES = {
    "auto": None,
    **dict.fromkeys(("float32", "fp32", "f32", "float"), DType.FLOAT32),
    **dict.fromkeys(("bfloat16", "bf16"), DType.BFLOAT16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), DType.FLOAT16),
}


def _dtype(text: str) -> DType | None:
    name = text.strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, float32, bfloat16 or float16")
    return _DTYPES[name]


def _device(text: str) -> str | None:
    name = text.strip().lower()
    return None if name == "auto" else name


def _chat_template(given: str) -> str:
    """The text itself travels, since a replica may not see the file."""
    if "{{" in given or "{%" in given:
        return given
    try:
        text = Path(given).expanduser().read_text(encoding="utf-8-sig")
        if given.lower().endswith(".json"):
            text = json.loads(text)["chat_template"]
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {given!r} as UTF-8 text: {error}") from None
    except (KeyError, TypeError):
        text = ""
    if not (isinstance(text, str) and "{{" in text):
        raise argparse.ArgumentTypeError(f"{given!r} holds no Jinja template")
    return text


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="python -m rollout_grpc.serve", description=__doc__)
    _add_model_flags(parser.add_argument_group("the model").add_argument)
    _add_load_flags(parser.add_argument_group("memory and load").add_argument)
    _add_process_flags(parser.add_argument_group("listening and stopping").add_argument)
    _add_scale_flags(parser.add_argument_group("replicas and sharding").add_argument)
    ExtraOptions.add_flags(parser)
    parser.set_defaults(**{f.name: f.default for f in fields(EngineOptions) + fields(ScaleOptions)})
    add_vllm_flags(parser)
    parsed = parser.parse(arguments)
    check_vllm_flags(parser, parsed)
    return parsed


def _add_model_flags(add: _AddFlag) -> None:
    switch = partial(add, action="store_true")
    add("--model", metavar="ID_OR_FOLDER", help="a Hub id or a folder (default: %(default)s)")
    add("--revision", help="of a model on the Hub: a branch, a tag or a commit")
    add(
        "--chat-template",
        type=_chat_template,
        metavar="FILE_OR_TEXT",
        help="a Jinja template, in place of the model's own",
    )
    add("--dtype", type=_dtype, help="float32, bfloat16, float16, or auto: what is fast here")
    add("--device", type=_device, help="cpu, cuda, cuda:N, mps, or auto: the best there is")
    add("--threads", type=whole_number, metavar="N", help="CPU threads (default: from the machine)")
    add("--runner", choices=("flat", "native"), help="(default: flat where that is exact)")
    switch("--trust-remote-code", help="run the Python files of a checkpoint")
    switch("--portable", help="use torch's public operators alone")
    switch("--deterministic", help="give the same bits whatever else is in the batch; CPU only")


def _add_load_flags(add: _AddFlag) -> None:
    count, switch = partial(add, type=whole_number, metavar="N"), partial(add, action="store_true")
    count("--max-model-len", help="the limit on prompt plus completion (default: the model's)")
    count("--kv-cache-tokens", help="the size of the cache (default: a quarter of free memory)")
    add(
        "--gpu-memory-utilization",
        type=partial(number, low=0.01, high=1),
        metavar="X",
        help="the share of the GPU for the weights, a step and the cache together, such as 0.9",
    )
    count("--max-sequences", help="the most sequences that run at once (default: %(default)s)")
    count("--max-step-tokens", help="the most in a forward pass (default: 512, or 8192 on a GPU)")
    count("--max-queued-sequences", help="the most that run or wait (default: %(default)s)")
    add(
        "--speculation",
        choices=("on", "off"),
        help="draft from the prompt and its samples (default: on)",
    )
    switch("--in-place-updates", help="write updates straight into a model too large to stage")


def _add_process_flags(add: _AddFlag) -> None:
    file, switch = partial(add, metavar="FILE"), partial(add, action="store_true")
    port, seconds = partial(whole_number, low=0, high=65535), partial(add, type=number, metavar="S")
    add("--host", default="127.0.0.1", help="a name, an IP or unix:/path (default: %(default)s)")
    add("--port", type=port, default=50051, help="0 takes a free port (default: %(default)s)")
    file("--tls-cert", help="speak TLS, with this PEM certificate chain")
    file("--tls-key", help="the certificate's PEM key")
    file("--tls-client-ca", help="admit only callers whose certificate this authority signed")
    switch(
        "--allow-unauthenticated",
        help="listen beyond loopback with neither ROLLOUT_TOKEN nor ROLLOUT_WRITE_TOKEN set",
    )
    seconds("--grace-seconds", default=25, help="for open calls, on SIGTERM (default: %(default)s)")
    switch("--exit-with-stdin", help="exit when standard input closes")


def _add_scale_flags(add: _AddFlag) -> None:
    count = partial(add, type=whole_number, metavar="N")
    count("--replicas", help="run so many engines as Ray actors, behind this one address")
    add("--ray-address", metavar="HOST:PORT", help="their cluster, or auto (default: a local Ray)")
    add("--ray-wait-seconds", type=number, metavar="S", help="for its head and nodes (default: 0)")
    count("--cpus-per-replica", help="(default: --threads for each rank, or an equal share)")
    add("--gpus-per-replica", type=number, metavar="X", help="(default: one a rank, if any)")
    count("--tensor-parallel", help="shard the model over so many processes")


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    return EngineOptions(**{f.name: getattr(arguments, f.name) for f in fields(EngineOptions)})


def scale_options(arguments: argparse.Namespace) -> ScaleOptions:
    return ScaleOptions(**{f.name: getattr(arguments, f.name) for f in fields(ScaleOptions)})


def process_options(arguments: argparse.Namespace) -> process.ProcessOptions:
    return process.ProcessOptions(
        endpoint=Endpoint.parse(arguments.host, arguments.port),
        access=Access.from_environment(),
        tls=Tls.from_flags(arguments.tls_cert, arguments.tls_key, arguments.tls_client_ca),
        allow_unauthenticated=arguments.allow_unauthenticated,
        grace_seconds=arguments.grace_seconds,
        exit_with_stdin=arguments.exit_with_stdin,
        extras=ExtraOptions.from_arguments(arguments),
    )


def _load(options: EngineOptions, scale: ScaleOptions, loop: asyncio.AbstractEventLoop) -> Backend:
    if scale.spreads:
        from rollout_grpc.cluster.launch import launch

        return launch(options, scale, process.say, loop)
    process.say("Importing torch and transformers")
    # That takes seconds, so --help, a wrong flag and a taken port all come first.
    gc.disable()  # Collecting while they are imported adds a third to that time.
    from rollout_grpc.local_backend import LocalBackend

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
    raise_open_file_limit()
    try:
        engine, scale = engine_options(arguments), scale_options(arguments)
        scale.check(engine)
        options = process_options(arguments)
        with asyncio.Runner(loop_factory=_loop_factory()) as runner:
            runner.run(process.run(options, partial(_load, engine, scale, runner.get_loop())))
    except RolloutError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
