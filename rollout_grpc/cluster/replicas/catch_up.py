"""Brings a replica that has just started to the state of the others."""

from collections.abc import Callable
from contextlib import aclosing

from rollout_grpc.cluster.replicas.broadcast import BroadcastUpdate
from rollout_grpc.cluster.replicas.desired_state import DesiredState
from rollout_grpc.cluster.replicas.link import Link
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import RolloutError


async def catch_up(
    link: Link, desired: DesiredState, find_source: Callable[[], Link | None]
) -> None:
    """No update may run meanwhile. The link may serve if nothing else is awaited first.

    When `find_source` finds none, it has seen to it that `desired` says what was lost.
    """
    # Even before any commit, since the checkpoint may have been overwritten in the meantime.
    while (source := find_source()) and desired.sleep_level is not SleepLevel.WEIGHTS:
        try:
            await _copy_weights(source, link)
            break
        except RolloutError:
            if not source.closed.done():
                raise
    for adapter in desired.adapters.values():
        async with BroadcastUpdate([link], adapter.manifest) as update:
            for bucket in adapter.buckets:
                await update.write(bucket)
            await update.prepare()
            await update.commit()
    link.refresh()
    level = SleepLevel.AWAKE
    while level is not desired.sleep_level:  # The weights may be lost meanwhile.
        await link.call(Operations.sleep, level := desired.sleep_level)
    if seconds := desired.pause_left:
        link.call(Operations.pause, seconds)


async def _copy_weights(source: Link, link: Link) -> None:
    manifest = await source.call(Operations.begin_export)
    async with (
        BroadcastUpdate([link], manifest) as update,
        aclosing(source.stream(Operations.export)) as buckets,
    ):
        async for bucket in buckets:
            await update.write(bucket)
        await update.prepare()
        await update.commit()
