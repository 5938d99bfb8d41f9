"""The commands that sample and score. Each docstring is its command's help."""

import sys
from argparse import Namespace
from collections.abc import Iterator

from rich.console import Group
from rich.table import Table

from rollout_client import (
    ChatMessage,
    GenerateOptions,
    InvalidRequestError,
    RolloutClient,
    Sample,
    TopLogprobs,
    join_samples,
)
from rollout_client.cli.output import Output, counted, table


def generate(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Sample completions of a prompt."""
    flags = vars(arguments) | {"images": arguments.image}
    options = {name: flags[name] for name in GenerateOptions.__optional_keys__ & flags.keys()}
    prompt = _prompt(arguments)
    if output.as_json:
        output.json({"samples": client.generate(prompt, **options)})
        return
    live = arguments.n == 1
    if live:
        samples = join_samples(_echoed(client.stream(prompt, **options), output))
    else:
        samples = client.generate(prompt, **options)
    for sample in samples:
        # A server with no tokenizer gives no text.
        output.text(f"{('' if live else sample.text) if sample.text else list(sample.token_ids)}\n")
        if arguments.logprobs or arguments.top_logprobs:
            output.console.print(_token_table(sample))
        output.note(_summary(sample))


def score(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Give each token's logprob and rank."""
    prompt = _prompt(arguments)
    names = ("adapter", "min_policy_version", "request_id")
    shared = {name: getattr(arguments, name) for name in names} | {"images": arguments.image}
    token_ids = arguments.ids
    if token_ids is None:
        # The server has the tokenizer, and tells what it made of a prompt.
        (sample,) = client.generate(prompt, max_tokens=1, return_prompt_token_ids=True, **shared)
        token_ids = sample.prompt_token_ids
    start, temperature = arguments.start, arguments.temperature
    scores = client.score_top_k(
        token_ids, k=arguments.k, start=start, temperature=temperature, **shared
    )
    total = sum(position.logprob for position in scores.positions)
    rows = (
        (at, token_ids[at], f"{position.logprob:.4f}", position.rank, _alternatives(position.top))
        for at, position in enumerate(scores.positions, start)
    )
    output.result(
        {"token_ids": token_ids, "start": start}
        | {"policy_version": scores.policy_version, "positions": scores.positions},
        Group(
            table(
                ["position", "token", "logprob", "rank", "most likely" * bool(arguments.k)], rows
            ),
            f"{counted(len(scores.positions), 'position')}, logprob {total:.4f}, "
            f"mean {total / len(scores.positions):.4f}, version {scores.policy_version}",
        ),
    )


def _prompt(arguments: Namespace) -> str | list[int] | list[ChatMessage]:
    is_chat = arguments.chat or arguments.system is not None
    if arguments.ids is not None:
        if is_chat:
            raise InvalidRequestError("--chat and --system take text, and cannot go with --ids.")
        return list(arguments.ids)
    text: str = _standard_input() if arguments.text == "-" else arguments.text
    if not is_chat:
        return text
    system = [] if arguments.system is None else [ChatMessage("system", arguments.system)]
    return [*system, ChatMessage("user", text)]


def _standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"Standard input is not UTF-8, at byte {error.start}.") from None


def _echoed(pieces: Iterator[Sample], output: Output) -> Iterator[Sample]:
    for piece in pieces:
        output.text(piece.text)
        yield piece


def _token_table(sample: Sample) -> Table:
    tops = sample.top_logprobs or [TopLogprobs()] * len(sample.token_ids)
    columns = zip(sample.token_ids, sample.logprobs, sample.policy_versions, tops, strict=True)
    return table(
        ["token", "logprob", "version", "most likely" * bool(sample.top_logprobs)],
        ((token, f"{p:.4f}", version, _alternatives(top)) for token, p, version, top in columns),
    )


def _alternatives(top: TopLogprobs) -> str:
    return "  ".join(f"{t}: {p:.4f}" for t, p in zip(top.token_ids, top.logprobs, strict=True))


def _summary(sample: Sample) -> str:
    parts = [counted(len(sample.token_ids), "token"), str(sample.finish_reason)]
    if sample.token_ids:
        versions = " then ".join(map(str, dict.fromkeys(sample.policy_versions)))
        parts += [f"logprob {sum(sample.logprobs):.4f}", f"version {versions}"]
    return f"[sample {sample.index}: {', '.join(parts)}]"
