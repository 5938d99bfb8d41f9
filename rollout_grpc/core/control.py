"""What an operator can ask of a running server."""

import enum

from rollout_grpc.core.checks import check_real

DEFAULT_LEASE_SECONDS = 60.0
MAX_LEASE_SECONDS = 3600.0


class SleepLevel(enum.IntEnum):
    """What a server has freed."""

    AWAKE = 0
    CACHE = 1
    WEIGHTS = 2


def check_lease(seconds: float) -> None:
    check_real("lease_seconds", seconds, allow_zero=False, high=MAX_LEASE_SECONDS)
