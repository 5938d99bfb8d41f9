"""A trainer's process that makes some updates, and dies or freezes in one more."""

import argparse
import itertools
import os
import random
import signal
import sys
import threading
import time

from rollout_client import RolloutClient, RolloutError, UnavailableError
from rollout_client.weights import batches, calls, reader
from tests.soak import plan
from tests.support import forking
from tests.support.ranks import join_group

# How a rank that outlives the other says what it was told about the last update.
COMMITTED, NOT_COMMITTED, UNKNOWN = 10, 11, 12


def running_sender(address, sender, *flags):
    return forking.running_module(__name__, address, sender, *flags)


def send_small_batches(set_value=setattr):
    """So that a tiny model's update has many messages to be cut off between."""
    set_value(reader, "CHUNK_BYTES", 4096)
    for outlet in (batches.InlineOutlet, batches.RelayOutlet, batches.RingOutlet):
        set_value(outlet, "capacity", 8192)


def _raise_after_message(number, fault):
    """Counted from 1 after the manifest. The last one is the commit, which -1 stands for."""
    send, count = calls.UpdateCall.send, itertools.count(1)

    def send_and_fail(call, message):
        send(call, message)
        if next(count) == number or (number == -1 and len(message) == 2):
            time.sleep(0.005)  # gRPC sends on a thread of its own.
            signal.raise_signal(fault)

    calls.UpdateCall.send = send_and_fail


def _outlive(client, version):
    try:
        plan.push(client, version)
    except RolloutError as error:
        return UNKNOWN if isinstance(error, UnavailableError) else NOT_COMMITTED
    return COMMITTED


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("address")
    parser.add_argument("sender", type=int)
    parser.add_argument("--updates", type=int, default=1, help="how many succeed first")
    parser.add_argument("--interval", type=float, default=0)
    parser.add_argument("--signal", type=signal.Signals.__getitem__, default="SIGKILL")
    parser.add_argument("--after-message", type=int, help="default: at a random time")
    parser.add_argument("--meeting", help="a folder, in which two ranks find each other")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--survives", action="store_true")
    options = parser.parse_args()
    if options.meeting:
        join_group(options.meeting, options.rank, 2)
    send_small_batches()
    versions = itertools.count(plan.first_version(options.sender))
    with RolloutClient(options.address, timeout=60) as client:
        for version in itertools.islice(versions, options.updates):
            began = time.monotonic()
            plan.push(client, version)
            seconds = time.monotonic() - began
            time.sleep(max(0, options.interval - seconds))
        if options.survives:
            sys.exit(_outlive(client, next(versions)))
        if options.after_message:
            _raise_after_message(options.after_message, options.signal)
        else:
            delay = random.Random(options.sender).uniform(0, 1.1 * seconds)
            threading.Timer(delay, os.kill, [os.getpid(), options.signal]).start()
        plan.push(client, next(versions))
        os.read(0, 1)


if __name__ == "__main__":
    main()
