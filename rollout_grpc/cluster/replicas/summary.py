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
class Seat:
    """A place in the fleet, which one life of a replica holds after another."""

    index: int
    link: Link | None = None
    restarts: int = 0
    failed_starts: int = 0
    earlier: Counters = field(default_factory=Counters)
    """What its earlier lives had counted when they were last asked."""

    def vacate(self) -> None:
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
            host=link.greeting.host,
            process_id=link.greeting.process_id,
            policy_version=link.info.policy_version,
            counters=_add([self.earlier, link.info.counters]),
            **{name: getattr(link.info, name) for name in _LOAD},
        )


def summarise(
    model: ServerInfo, agreed: DesiredState, seats: Iterable[Seat], unplaced: int
) -> ServerInfo:
    """`model` is a replica's latest info. `unplaced` counts the sequences that wait for one."""
    replicas = tuple(seat.describe() for seat in seats)
    if agreed.lost:
        replicas = tuple(replace(replica, ready=False) for replica in replicas)
    load: dict[str, Any] = {name: sum(getattr(r, name) for r in replicas) for name in _LOAD}
    load["waiting_sequences"] += unplaced
    return replace(
        model,
        policy_version=agreed.policy_version,
        instance_id=agreed.instance_id,
        paused=agreed.pause_left > 0,
        sleep_level=SleepLevel.AWAKE if agreed.lost else agreed.sleep_level,
        needs_weights=agreed.sleep_level is SleepLevel.WEIGHTS,
        adapters=tuple(info for info in model.adapters if info.name in agreed.adapters),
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
