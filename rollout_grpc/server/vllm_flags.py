"""The flags of `vllm serve`. Each works, or says what to use in its place."""

import argparse
from collections.abc import Callable

from rollout_grpc.core.flags import Parser, whole_number

_SAME_AS: dict[tuple[str, ...], tuple[str, Callable[[str], object]]] = {
    ("--max-num-seqs",): ("max_sequences", whole_number),
    ("--max-num-batched-tokens",): ("max_step_tokens", whole_number),
    ("--tensor-parallel-size", "-tp"): ("tensor_parallel", whole_number),
    # One replica would still start Ray.
    ("--data-parallel-size", "-dp"): ("replicas", lambda n: None if n == "1" else whole_number(n)),
    ("--ssl-certfile",): ("tls_cert", str),
    ("--ssl-keyfile",): ("tls_key", str),
}
_ALWAYS_ON = (
    *("--enable-prefix-caching", "--enable-chunked-prefill", "--enable-sleep-mode"),
    *("--enable-lora", "--enable-auto-tool-choice", "--enable-scale-out", "--return-sampling-mask"),
    *("--enable-tokenizer-info-endpoint", "--enable-prompt-tokens-details"),
    *("--enable-return-routed-experts", "--disable-log-requests", "--no-enable-log-requests"),
    "--disable-uvicorn-access-log",
)
_ONLY_VALUES = {
    "--logprobs-mode": ("processed_logprobs",),
    "--generation-config": ("vllm",),
    "--model-impl": ("auto", "transformers"),
    "--load-format": ("auto", "safetensors"),
    "--kv-cache-dtype": ("auto",),
    "--pipeline-parallel-size": ("1",),
}
_ADVICE = {
    ("--logprobs-mode",): "logprobs are those of the distribution that was sampled from, and "
    "a request's return_raw_logprobs adds the model's own",
    ("--generation-config", "--override-generation-config", "--seed"): "set sampling options, and "
    "the seed, in each request",
    ("--model-impl", "--load-format"): "leave it out, since transformers loads and runs the model",
    ("--tool-call-parser", "--reasoning-parser", "--chat-template-content-format"): "leave it out, "
    "since the format is found from the tokenizer's templates",
    ("--default-chat-template-kwargs",): "send chat_template_kwargs in each request, or set the "
    "variable at the top of a --chat-template",
    ("--api-key",): "set ROLLOUT_TOKEN in the environment",
    ("--uds",): "use --host unix:/path",
    ("--ssl-ca-certs", "--ssl-cert-reqs"): "use --tls-client-ca",
    ("--enforce-eager", "--compilation-config"): "leave it out, or use --portable for torch's own "
    "operators alone",
    ("--max-lora-rank", "--max-loras", "--max-cpu-loras"): "leave it out, since an adapter takes "
    "its memory when it is loaded",
    ("--lora-modules",): "load adapters once the server runs, by the client's push or from under "
    "--adapter-root",
    ("--max-logprobs", "--limit-mm-per-prompt"): "leave it out, since only the limits of a request "
    "apply",
    ("--weight-transfer-config", "--worker-extension-cls"): "leave it out, since weights arrive "
    "over gRPC",
    ("--guided-decoding-backend", "--structured-outputs-config"): "leave it out, since llguidance "
    "serves every format",
    ("--quantization", "-q", "--kv-cache-dtype"): "nothing is quantised here, so use --dtype",
    ("--speculative-config",): "leave it out, since the server drafts by itself, with no draft "
    "model, unless you give --speculation off",
    ("--pipeline-parallel-size", "-pp", "--enable-expert-parallel"): "use --tensor-parallel",
    ("--distributed-executor-backend",): "use --replicas, with --ray-address for a cluster",
    ("--kv-cache-memory-bytes", "--num-gpu-blocks-override"): "use --kv-cache-tokens",
    ("--block-size", "--swap-space", "--cpu-offload-gb"): "leave it out, since the cache has a "
    "slot for each token, and nothing leaves the device",
    ("--no-enable-prefix-caching",): "leave it out, since every update empties the prefix cache",
    ("--tokenizer", "--tokenizer-mode", "--tokenizer-revision"): "save the tokenizer in the "
    "model's folder",
    ("--hf-overrides", "--rope-scaling"): "change config.json in the model's folder",
    ("--download-dir",): "set HF_HUB_CACHE in the environment",
    ("--hf-token",): "set HF_TOKEN in the environment",
    ("--enable-log-requests",): "use --log-prompts",
    ("--disable-log-stats", "--uvicorn-log-level"): "use --status-seconds for fewer lines",
}


def add_vllm_flags(parser: Parser) -> None:
    """They stay out of --help. Call `check_vllm_flags` on what has been parsed."""
    add, hidden = parser.add_argument, argparse.SUPPRESS
    add("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    for flags, (name, kind) in _SAME_AS.items():
        add(*flags, dest=name, type=kind, default=hidden, help=hidden)
    for flag in _ALWAYS_ON:
        add(flag, action="store_true", default=hidden, help=hidden)
    for flags in _ADVICE:
        for flag in flags:
            add(flag, dest=flag, nargs=1 if flag in _ONLY_VALUES else "*", help=hidden)


def check_vllm_flags(parser: Parser, arguments: argparse.Namespace) -> None:
    """Names all that are refused at once, so that one edit mends the command."""
    refused = [
        f"{flag} is not supported: {advice}"
        for flags, advice in _ADVICE.items()
        for flag in flags
        if (values := vars(arguments).pop(flag)) is not None
        and " ".join(values) not in _ONLY_VALUES.get(flag, ())
    ]
    if refused:
        parser.error("; ".join(refused))
    if (model := vars(arguments).pop("positional_model")) is not None:
        if arguments.model not in (model, parser.get_default("model")):
            parser.error(f"--model is given, so {model!r} is one argument too many")
        arguments.model = model
