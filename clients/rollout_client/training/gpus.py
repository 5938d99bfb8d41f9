"""Finds GPUs that nothing uses."""

import logging
import os
import subprocess
from collections.abc import Collection

import torch

logger = logging.getLogger(__name__)

_IDLE_MIB = 1024
_QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits")


def free_gpus(taken: Collection[int]) -> dict[int, str]:
    """The UUIDs of the visible GPUs that are idle and not `taken`, by torch's numbers."""
    # A rank has its GPU whether or not it has put anything there yet.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    others = [index for index in range(ranks, torch.cuda.device_count()) if index not in taken]
    if not others:
        return {}
    try:  # To ask torch would put a context of some hundred MB on each GPU, for good.
        listing = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("The server stays on the trainer's GPU, since nvidia-smi failed: %s", error)
        return {}
    rows = (line.partition(", ") for line in listing.stdout.splitlines())
    idle = {uuid for uuid, _, used in rows if used.isdigit() and int(used) < _IDLE_MIB}
    uuids = {index: f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in others}
    return {index: uuid for index, uuid in uuids.items() if uuid in idle}
