"""The commands and their flags."""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rollout_client import InFlight, RolloutClient
from rollout_client.address import DEFAULT_ADDRESS
from rollout_client.cli import control, sampling, status, top, weights
from rollout_client.cli.output import Output
from rollout_client.connection import DEFAULT_TIMEOUT
from rollout_grpc.core.control import DEFAULT_LEASE_SECONDS
from rollout_grpc.core.flags import Parser, number, whole_number

ADDRESS_VARIABLE = "ROLLOUT_ADDRESS"

_Command = Callable[[RolloutClient, argparse.Namespace, Output], None]
_AddFlag = Callable[..., object]
_DESCRIPTION = (
    "Talks to a rollout server. The token comes from ROLLOUT_WRITE_TOKEN or ROLLOUT_TOKEN, and "
    "certificates from ROLLOUT_TLS_CA, ROLLOUT_TLS_CERT and ROLLOUT_TLS_KEY."
)


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="python -m rollout_client", description=_DESCRIPTION)
    _add_common_flags(parser)
    address = os.environ.get(ADDRESS_VARIABLE) or DEFAULT_ADDRESS
    parser.set_defaults(address=address, timeout=DEFAULT_TIMEOUT, json=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(run: _Command) -> argparse.ArgumentParser:
        child = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        child.set_defaults(run=run)
        _add_common_flags(child)
        return child

    command(status.info)
    _add_top_flags(command(top.top).add_argument)
    _add_generate_flags(command(sampling.generate))
    _add_score_flags(command(sampling.score))
    _add_push_flags(command(weights.push).add_argument)
    _add_load_flags(command(weights.load).add_argument)
    _add_folder_flags(command(weights.verify).add_argument)
    command(status.adapters)
    command(control.unload).add_argument("name", metavar="NAME")
    command(control.pause).add_argument(
        "--lease-seconds",
        type=float,
        default=DEFAULT_LEASE_SECONDS,
        metavar="S",
        help="resume by itself after so long (default: %(default)g)",
    )
    command(control.resume)
    target = command(control.abort).add_mutually_exclusive_group(required=True)
    target.add_argument("request_id", nargs="?", metavar="REQUEST_ID")
    target.add_argument("--all", action="store_true", help="every caller's calls")
    command(control.sleep).add_argument(
        "--level", type=int, choices=(1, 2), default=1, help="2 frees the weights too (default: 1)"
    )
    command(control.wake)
    return parser.parse(words)


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    # With no default of its own, a command's copy leaves alone what came before the command.
    add = partial(parser.add_argument, default=argparse.SUPPRESS)
    add("--address", help=f"the server's (default: {ADDRESS_VARIABLE}, or {DEFAULT_ADDRESS})")
    add("--timeout", type=float, metavar="S", help=f"for each call (default: {DEFAULT_TIMEOUT:g})")
    add("--json", action="store_true", help="print one line of JSON")


def _add_top_flags(add: _AddFlag) -> None:
    interval = partial(number, low=0.05)
    add("--interval", type=interval, default=1.0, metavar="S", help="(default: %(default)g)")
    add("--count", type=whole_number, metavar="N", help="end after so many views")


def _add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    prompt, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    prompt.add_argument("text", nargs="?", metavar="TEXT", help="- reads standard input")
    prompt.add_argument("--ids", type=_token_ids, help="token ids in place of text, as in 5,6,7")
    add("--chat", action="store_true", help="the text is a user's message, for the chat template")
    add("--system", metavar="TEXT", help="a system message; it implies --chat")
    add("--image", type=_file, action="append", metavar="FILE", help="may be repeated")
    add("--adapter", metavar="NAME", help="go through this LoRA adapter")
    add("--temperature", type=float, default=1.0, metavar="X", help="(default: 1)")
    add("--min-policy-version", type=int, default=0, metavar="N", help="wait for this version")
    add("--request-id", metavar="ID", help="a name for abort")


def _add_generate_flags(parser: argparse.ArgumentParser) -> None:
    _add_prompt_flags(parser)
    add = parser.add_argument
    count, real = partial(add, type=int, metavar="N"), partial(add, type=float, metavar="X")
    count("-n", "--n", default=1, help="the number of samples (default: 1)")
    count("--max-tokens", default=256, help="(default: %(default)s)")
    count("--min-tokens", help="do not stop sooner")
    count("--seed", help="(default: random)")
    count("--top-k", help="sample from so many of the most likely tokens")
    real("--top-p", help="sample from the tokens that make up this probability")
    real("--min-p", help="sample from the tokens at least this likely, next to the best")
    real("--repetition-penalty", help="(default: 1)")
    real("--presence-penalty", help="(default: 0)")
    real("--frequency-penalty", help="(default: 0)")
    shape = parser.add_mutually_exclusive_group().add_argument
    shape("--json-schema", metavar="JSON", help="the completion follows this schema")
    shape("--regex", metavar="PATTERN", help="the completion matches this")
    shape(
        "--choices",
        action="append",
        metavar="TEXT",
        help="give it once for each choice",
    )
    add("--bad-words", action="append", metavar="TEXT", help="may be repeated")
    add("--allowed-token-ids", type=_token_ids, metavar="IDS", help="mask all others")
    add("--stop", action="append", metavar="TEXT", help="may be repeated")
    add("--stop-token-ids", type=_token_ids, metavar="IDS", help="as in 5,6,7")
    add("--ignore-eos", action="store_true", help="do not stop at the end-of-sequence tokens")
    add("--logprobs", action="store_true", help="list each token with its logprob and version")
    count("--top-logprobs", help="also list so many of the most likely tokens")


def _add_score_flags(parser: argparse.ArgumentParser) -> None:
    _add_prompt_flags(parser)
    count = partial(parser.add_argument, type=int, metavar="N")
    count("-k", "--k", default=0, help="also list so many of the most likely tokens")
    count("--start", default=1, help="the first position to score (default: 1)")


def _add_folder_flags(add: _AddFlag) -> None:
    add("folder", metavar="FOLDER", help="a safetensors checkpoint, or a PEFT adapter")
    add("--adapter", metavar="NAME", help="an adapter's name there (default: the folder's)")
    add("--partial", action="store_true", help="the folder holds only some of the tensors")


def _add_push_flags(add: _AddFlag) -> None:
    _add_folder_flags(add)
    _add_commit_flags(add)
    add("--shared-memory", action=argparse.BooleanOptionalAction, help="(default: if possible)")


def _add_load_flags(add: _AddFlag) -> None:
    add("path", metavar="PATH", help="a folder of the server's, absolute or relative to that root")
    add("--adapter", metavar="NAME", help="serve a PEFT folder under this name")
    add("--partial", action="store_true", help="the folder holds only some of the tensors")
    _add_commit_flags(add)


def _add_commit_flags(add: _AddFlag) -> None:
    add("--policy-version", type=int, metavar="N", help="(default: the served one plus one)")
    modes = [mode.value for mode in InFlight]
    add("--in-flight", choices=modes, default="keep", help="the running samples (default: keep)")


def _token_ids(text: str) -> list[int]:
    """Takes a list as Python or JSON prints it, too."""
    try:
        return [int(word) for word in text.strip().strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r:.60} is not a list such as 5,6,7") from None


def _file(path: str) -> bytes:
    try:
        return Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path!r}: {error.strerror}") from None
