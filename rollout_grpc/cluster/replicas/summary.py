"""The replicas' figures, each by itself and added up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from rollout_grpc.cluster.replicas.desired_state import DesiredState
from rollout_grpc.cluster.replicas.link import Link
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.info import Counters, ReplicaInfo, ServerInfo

_LOAD = ("running_sequences", "waiting_sequences", "kv_cache_tokens", "kv_cache_tokens_used")


@dataclass
class Member:
    """One replica of the fleet, across its restarts."""

    index: int
    link: Link | None = None
    restarts: int = 0
    failed_starts: int = 0
    earlier: Counters = field(default_factory=Counters)
    """What its earlier processes had counted when they were last asked."""

    def record_death(self) -> None:
        self.earlier, self.link = self.describe().counters, None
        self.restarts += 1

    def describe(self) -> ReplicaInfo:
        empty = ReplicaInfo(
            index=self.index, ready=False, restarts=self.restarts, counters=self.earlier
        )
        if (link := self.link) is None:
            return empty
        return replace(
            empty,
            ready=not link.closed.done(),
            host=link.handshake.host,
            process_id=link.handshake.process_id,
            policy_version=link.info.policy_version,
            counters=_add([self.earlier, link.info.counters]),
            **{name: getattr(link.info, name) for name in _LOAD},
        )


def summarise(
    model: ServerInfo, desired: DesiredState, members: Iterable[Member], unassigned: int
) -> ServerInfo:
    """`model` is a replica's latest info. `unassigned` counts the sequences that wait for one."""
    replicas = tuple(member.describe() for member in members)
    if desired.lost:
        replicas = tuple(replace(replica, ready=False) for replica in replicas)
    load: dict[str, Any] = {name: sum(getattr(r, name) for r in replicas) for name in _LOAD}
    load["waiting_sequences"] += unassigned
    return replace(
        model,
        policy_version=desired.policy_version,
        instance_id=desired.instance_id,
        paused=desired.pause_left > 0,
        sleep_level=SleepLevel.AWAKE if desired.lost else desired.sleep_level,
        needs_weights=desired.sleep_level is SleepLevel.WEIGHTS,
        adapters=tuple(info for info in model.adapters if info.name in desired.adapters),
        counters=_add([replica.counters for replica in replicas]),
        replicas=replicas,
        **load,
    )


def _add(counters: Sequence[Counters]) -> Counters:
    sums: dict[str, Any] = {}
    for name in (each.name for each in fields(Counters)):
        values = [getattr(each, name) for each in counters]
        by_bucket = isinstance(values[0], tuple)
        sums[name] = tuple(map(sum, zip(*values, strict=True))) if by_bucket else sum(values)
    return Counters(**sums)
