"""Brings a replica that has just started to the state of the others."""

from collections.abc import Callable
from contextlib import aclosing

from rollout_grpc.cluster.replicas.desired_state import DesiredState
from rollout_grpc.cluster.replicas.link import Link
from rollout_grpc.cluster.replicas.staging import SpreadUpdate
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import RolloutError


async def catch_up(link: Link, agreed: DesiredState, find_donor: Callable[[], Link | None]) -> None:
    """No update may run meanwhile. The link may serve if nothing else is awaited first.

    When `find_donor` finds none, it has seen to it that `agreed` says what was lost.
    """
    # Even before any commit, since the checkpoint may have been overwritten in the meantime.
    while (donor := find_donor()) and agreed.sleep_level is not SleepLevel.WEIGHTS:
        try:
            await _copy_weights(donor, link)
            break
        except RolloutError:
            if not donor.closed.done():
                raise
    for adapter in agreed.adapters.values():
        async with SpreadUpdate([link], adapter.manifest) as update:
            for parcel in adapter.parcels:
                await update.write(parcel)
            await update.prepare()
            await update.commit()
    link.refresh()
    level = SleepLevel.AWAKE
    while level is not agreed.sleep_level:  # The weights may be lost meanwhile.
        await link.call("sleep", level := agreed.sleep_level)
    if seconds := agreed.pause_left:
        link.call("pause", seconds)


async def _copy_weights(donor: Link, link: Link) -> None:
    async with (
        aclosing(donor.stream("export")) as parts,
        SpreadUpdate([link], await anext(parts)) as update,
    ):
        async for parcel in parts:
            await update.write(parcel)
        await update.prepare()
        await update.commit()
