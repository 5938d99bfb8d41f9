"""multiprocessing's fork server for TRL's workers, without the ten seconds of importing TRL."""

import multiprocessing
import os
import sys
from multiprocessing import context, forkserver, resource_tracker, util
from unittest.mock import patch


def start(*modules):
    """Forks it from this process. Call it before any gRPC channel exists."""
    multiprocessing.set_forkserver_preload(list(modules))
    resource_tracker.ensure_running()
    with patch.object(util, "spawnv_passfds", _fork if sys.platform == "linux" else _spawn):
        forkserver.ensure_running()


def in_place_of_spawn():
    """TRL's worker still gets everything pickled, and shares no memory with the trainer."""
    return patch.object(context.SpawnProcess, "_Popen", vars(context.ForkServerProcess)["_Popen"])


def _fork(python, arguments, kept):
    if pid := os.fork():
        return pid
    try:
        util.spawnv_passfds = _spawn
        # A pipe that it held open would keep others waiting, and itself from ending with us.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, nothing, *kept}:
            os.dup2(nothing, descriptor)
        exec(arguments[-1], {})
    finally:
        os._exit(0)


_spawn = util.spawnv_passfds
