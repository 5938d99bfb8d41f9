"""A live view of a server."""

import contextlib
import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.live import Live

from rollout_client import DeadlineExceededError, RolloutClient, ServerInfo, UnavailableError
from rollout_client.cli.output import Output, inert
from rollout_client.cli.status import overview

_POLL_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Rates:
    """Between two views. A share or a mean of nothing is None."""

    generated_tokens_per_second: float
    prompt_tokens_per_second: float
    scored_positions_per_second: float
    cached_prompt_share: float | None
    first_token_seconds: float | None
    replica_tokens_per_second: dict[int, float]
    drafted_tokens_per_second: float
    accepted_tokens_per_second: float


def rates_between(old: ServerInfo, new: ServerInfo, seconds: float) -> Rates:
    def grown(name: str) -> float:
        # A sum over replicas can go down when one of them starts again.
        return max(0.0, float(getattr(new.counters, name) - getattr(old.counters, name)))

    waits = sum(new.counters.first_token_counts) - sum(old.counters.first_token_counts)
    prompts = grown("prompt_tokens")
    before = {replica.index: replica.counters.generated_tokens for replica in old.replicas}
    return Rates(
        grown("generated_tokens") / seconds,
        prompts / seconds,
        grown("scored_positions") / seconds,
        grown("cached_prompt_tokens") / prompts if prompts else None,
        grown("first_token_seconds") / waits if waits > 0 else None,
        {
            r.index: max(0, r.counters.generated_tokens - before.get(r.index, 0)) / seconds
            for r in new.replicas
        },
        grown("drafted_tokens") / seconds,
        grown("accepted_tokens") / seconds,
    )


def top(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Watch the speed and the load, until Ctrl-C."""
    views = itertools.islice(_views(client, arguments), arguments.count)
    with contextlib.suppress(KeyboardInterrupt):
        if output.as_json or not output.console.is_terminal:
            for value, view in views:
                output.result(value, Group(view, ""))
        else:
            with Live(console=output.console, auto_refresh=False) as live:
                for _, view in views:
                    live.update(view, refresh=True)


def _views(client: RolloutClient, arguments: Namespace) -> Iterator[tuple[object, RenderableType]]:
    """A server that is not there at first is an error. One that goes away is waited for."""
    timeout = min(arguments.timeout, _POLL_TIMEOUT_SECONDS)
    old, then = client.info(), time.monotonic()
    while True:
        time.sleep(arguments.interval)
        try:
            new, now = client.info(timeout=timeout), time.monotonic()
        except (UnavailableError, DeadlineExceededError) as error:
            yield {"info": None, "rates": None, "unavailable": str(error)}, inert(str(error))
            continue
        rates = rates_between(old if old.instance_id == new.instance_id else new, new, now - then)
        yield {"info": new, "rates": rates}, _view(client.address, new, rates)
        old, then = new, now


def _view(address: str, served: ServerInfo, rates: Rates) -> RenderableType:
    share, wait = rates.cached_prompt_share, rates.first_token_seconds
    cached = "" if share is None else f", {share:.0%} from the cache"
    drafted, accepted = rates.drafted_tokens_per_second, rates.accepted_tokens_per_second
    rows = [
        ("Server", f"{served.model} at {address}"),
        ("Sampling", f"{rates.generated_tokens_per_second:,.0f} tokens/s"),
        ("Speculation", f"{drafted:,.0f} tokens/s drafted, {accepted:,.0f} accepted"),
        ("Prompts", f"{rates.prompt_tokens_per_second:,.0f} tokens/s{cached}"),
        ("Scoring", f"{rates.scored_positions_per_second:,.0f} positions/s"),
        ("First token", "-" if wait is None else f"after {wait * 1000:,.0f} ms on average"),
    ]
    return overview(served, rows, rates.replica_tokens_per_second)
