"""What verl loads through its entry points, whenever it is imported."""

import logging
from typing import Any

from rollout_client.verl.settings import NAME


def _replica_class() -> Any:
    from rollout_client.verl.replica import Replica

    return Replica


try:
    from verl.workers.rollout.base import _ROLLOUT_REGISTRY
    from verl.workers.rollout.replica import RolloutReplicaRegistry
except ImportError as error:
    # verl reports a plugin's failure only at debug level.
    logging.getLogger(__name__).warning("verl will not know the rollout %s: %s", NAME, error)
    raise

RolloutReplicaRegistry.register(NAME, _replica_class)
_ROLLOUT_REGISTRY[NAME, "async"] = "rollout_client.verl.adapter.ServerAdapter"
