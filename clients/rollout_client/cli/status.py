"""The commands that describe a server. Their docstrings are their help."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from rich import filesize
from rich.console import Group, RenderableType

from rollout_client import AdapterInfo, ReplicaInfo, RolloutClient, ServerInfo, SleepLevel
from rollout_client.cli.output import Output, counted, table


def info(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Show the model, the version and the load."""
    served = client.info()
    images = ", images" if served.accepts_images else ""
    rows = [
        ("Model", f"{served.model} ({served.dtype}{images})"),
        ("Runner", ": ".join(filter(None, (served.runner, served.runner_reason)))),
        ("Context", counted(served.max_model_len, "token")),
        ("Vocabulary", counted(served.vocab_size, "token")),
    ]
    output.result(served, overview(served, rows))


def adapters(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """List the LoRA adapters."""
    loaded = client.list_adapters()
    output.result({"adapters": loaded}, _adapters(loaded) if loaded else "No adapter is loaded.")


def overview(
    served: ServerInfo, first_rows: list[tuple[str, str]], speeds: Mapping[int, float] | None = None
) -> RenderableType:
    """`speeds` has the tokens per second of each replica, by its index."""
    counters, updates = served.counters, served.updates
    rows = [
        *first_rows,
        ("State", _state(served)),
        ("Policy version", f"{served.policy_version}"),
        (
            "Sequences",
            f"{served.running_sequences:,} running, {served.waiting_sequences:,} waiting",
        ),
        ("Cache", f"{_cache(served)} tokens; {counted(counters.preemptions, 'preemption')}"),
        (
            "Since the start",
            f"{counted(counters.finished_samples, 'sample')}, "
            f"{counted(counters.generated_tokens, 'token')} sampled, "
            f"{counters.scored_positions:,} scored",
        ),
    ]
    if drafted := counters.drafted_tokens:
        rows.append(("Drafted tokens", f"{drafted:,}, with {counters.accepted_tokens:,} accepted"))
    if updates.count:
        each = (
            f"{filesize.decimal(updates.bytes_received // updates.count)} in "
            f"{updates.seconds / updates.count:.2f} s, with a stall of "
            f"{updates.stall_seconds / updates.count * 1000:.1f} ms"
        )
        rows.append(("Updates", f"{updates.count:,}; on average {each}"))
    parts: list[RenderableType] = [table(["", ""], rows)]
    if served.adapters:
        parts += ["", _adapters(served.adapters)]
    if served.replicas:
        parts += ["", _replicas(served.replicas, speeds or {})]
    return Group(*parts)


def _state(served: ServerInfo) -> str:
    states = {
        "paused": served.paused,
        f"asleep at level {served.sleep_level:d}": served.sleep_level is not SleepLevel.AWAKE,
        "waiting for a whole update": served.needs_weights,
    }
    return ", ".join(state for state, holds in states.items() if holds) or "serving"


def _cache(load: ServerInfo | ReplicaInfo) -> str:
    return f"{load.kv_cache_tokens_used:,} of {load.kv_cache_tokens:,}"


def _adapters(loaded: Sequence[AdapterInfo]) -> RenderableType:
    return table(
        ["adapter", "version", "rank", "size"],
        ((a.name, a.policy_version, a.rank, filesize.decimal(a.size_bytes)) for a in loaded),
    )


def _replicas(replicas: Sequence[ReplicaInfo], speeds: Mapping[int, float]) -> RenderableType:
    rows = [
        {
            "replica": replica.index,
            "state": "ready" if replica.ready else "starting",
            "process": f"{replica.process_id} on {replica.host}" if replica.host else "",
            "restarts": replica.restarts,
            "version": replica.policy_version,
            "running": replica.running_sequences,
            "waiting": replica.waiting_sequences,
            "cache": _cache(replica),
        }
        | ({"tokens/s": f"{speeds.get(replica.index, 0):,.0f}"} if speeds else {})
        for replica in replicas
    ]
    return table(list(rows[0]), (list(row.values()) for row in rows))
